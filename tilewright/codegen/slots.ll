; A slot is an address and a capacity. Its memory grows with the sizes that a model meets.
;
; A context is an array of slots, all empty at first. Its pages take no memory until they are
; touched. The slots of outputs belong to the caller, and hold memory from malloc.

%Room = type { ptr, i64 }

declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @munmap(ptr, i64)
declare i32 @madvise(ptr, i64, i32)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @realloc(ptr, i64)

; Makes room for `size` bytes and keeps the first `kept`. Returns false if memory runs out.
define i1 @tw_reserve(ptr %slot, i64 %size, i64 %kept) noinline #0 {
entry:
  %capacity.at = getelementptr %Room, ptr %slot, i64 0, i32 1
  %capacity = load i64, ptr %capacity.at
  %fits = icmp ult i64 %size, %capacity
  br i1 %fits, label %done, label %grow
grow:
  ; Doubling keeps a size that creeps up cheap. Half a megabyte is worth a huge page.
  %doubled = shl i64 %capacity, 1
  %leaps = icmp ugt i64 %size, %doubled
  %wanted = select i1 %leaps, i64 %size, i64 %doubled
  %large = icmp uge i64 %wanted, 524288
  %low.bits = select i1 %large, i64 2097151, i64 65535
  %last = or i64 %wanted, %low.bits
  %rounded = add i64 %last, 1
  ; The flags are private, anonymous and unreserved.
  %new = call ptr @mmap(ptr null, i64 %rounded, i32 3, i32 16418, i32 -1, i64 0)
  %failed = icmp eq ptr %new, inttoptr (i64 -1 to ptr)
  br i1 %failed, label %refused, label %advise
advise:
  %huge.or.normal = select i1 %large, i32 14, i32 0
  call i32 @madvise(ptr %new, i64 %rounded, i32 %huge.or.normal)
  %old = load ptr, ptr %slot
  call ptr @memcpy(ptr %new, ptr %old, i64 %kept)
  call void @tw_release(ptr %slot, i64 1)
  store ptr %new, ptr %slot
  store i64 %rounded, ptr %capacity.at
  br label %done
done:
  ret i1 true
refused:
  ret i1 false
}

; Makes room in the slot of an output, as tw_reserve does in a context's.
define i1 @tw_supply(ptr %slot, i64 %size, i64 %kept) noinline #0 {
entry:
  %capacity.at = getelementptr %Room, ptr %slot, i64 0, i32 1
  %capacity = load i64, ptr %capacity.at
  %fits = icmp ule i64 %size, %capacity
  br i1 %fits, label %done, label %grow
grow:
  %old = load ptr, ptr %slot
  %new = call ptr @realloc(ptr %old, i64 %size)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %refused, label %keep
keep:
  store ptr %new, ptr %slot
  store i64 %size, ptr %capacity.at
  br label %done
done:
  ret i1 true
refused:
  ret i1 false
}

; Empties one or more slots of a context.
define void @tw_release(ptr %slots, i64 %count) #0 {
entry:
  br label %next
next:
  %n = phi i64 [0, %entry], [%n.next, %onward]
  %slot = getelementptr %Room, ptr %slots, i64 %n
  %room = load %Room, ptr %slot
  %address = extractvalue %Room %room, 0
  %capacity = extractvalue %Room %room, 1
  %empty = icmp eq i64 %capacity, 0
  br i1 %empty, label %onward, label %unmap
unmap:
  call i32 @munmap(ptr %address, i64 %capacity)
  store %Room zeroinitializer, ptr %slot
  br label %onward
onward:
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %count
  br i1 %more, label %next, label %done
done:
  ret void
}
