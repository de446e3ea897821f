; A model's entry point drives a GPU through this queue. `runtime/queue.py` serves it.
;
; Launches only add words to the queue, and are sent together when something must wait for them.
; A launch is its number, its blocks, its threads, the count of its arguments, and the arguments.
;
; The words of a queue: 0 the server, 1 the launches' words, 2 how many are used, 3 how many fit,
; 4 the weights, 5 the flag of failed checks, 6 the status of the call being queued, 8 the slots.
; The server takes a request and three words, and gives a status, which is negative for a fault.
; The requests: 0 wait, 1 reserve, 2 upload, 3 download, 4 copy on the device.

define i32 @tw_queue_ask(ptr %queue, i64 %request, i64 %a, i64 %b, i64 %c) noinline #0 {
  %server = load ptr, ptr %queue
  %status = call i32 %server(i64 %request, i64 %a, i64 %b, i64 %c)
  ret i32 %status
}

define i32 @tw_queue_launch(ptr %queue, ptr %launch, i64 %count) noinline #0 {
entry:
  %words.at = getelementptr i64, ptr %queue, i64 1
  %used.at = getelementptr i64, ptr %queue, i64 2
  %room.at = getelementptr i64, ptr %queue, i64 3
  %before = load i64, ptr %used.at
  %room = load i64, ptr %room.at
  %wanted = add i64 %before, %count
  %full = icmp ugt i64 %wanted, %room
  br i1 %full, label %drain, label %append
drain:
  %status = call i32 @tw_queue_ask(ptr %queue, i64 0, i64 0, i64 0, i64 0)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %refused, label %append
append:
  %words = load ptr, ptr %words.at
  %used = load i64, ptr %used.at
  %end = getelementptr i64, ptr %words, i64 %used
  %bytes = shl i64 %count, 3
  call ptr @memcpy(ptr %end, ptr %launch, i64 %bytes)
  %after = add i64 %used, %count
  store i64 %after, ptr %used.at
  ret i32 0
refused:
  ret i32 %status
}

; Makes room in a slot of the device's memory, as tw_reserve does on the host.
define i32 @tw_queue_reserve(ptr %queue, ptr %slot, i64 %size, i64 %kept) noinline #0 {
entry:
  %capacity.at = getelementptr %Room, ptr %slot, i64 0, i32 1
  %capacity = load i64, ptr %capacity.at
  %fits = icmp ule i64 %size, %capacity
  br i1 %fits, label %done, label %grow
grow:
  %address = ptrtoint ptr %slot to i64
  %status = call i32 @tw_queue_ask(ptr %queue, i64 1, i64 %address, i64 %size, i64 %kept)
  ret i32 %status
done:
  ret i32 0
}
