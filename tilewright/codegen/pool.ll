; This is the thread pool. The caller is thread 0 and works too.
;
; A job is a number of tasks, split into one even range for each thread. A thread takes its own
; range from the front and then steals from the back of the others', a quarter at a time. The job
; ends when its tasks do, not when every thread has reported, so a descheduled thread delays only
; the tasks that it has begun. Idle threads spin briefly, yielding, and then sleep.
;
; Stored builds share pools with later ones, so the places of `threads` and `tw_parallel` are fixed.

; A slot has cache lines to itself: range (next | end << 32), pthread, pool, thread number.
%Slot = type { i64, i64, ptr, i64, [12 x i64] }
%Pool = type {
  i64, ptr, ptr, i64, [12 x ptr],  ; 0 threads, 1 function, 2 frame, 3 stopping, 4 tw_parallel
  i64, i64, [14 x i64],            ; 5 epoch, 6 sleepers
  i64, [15 x i64],                 ; 8 tasks not yet finished
  [8 x i64], [8 x i64],            ; 10 mutex, 11 condition
  [0 x %Slot]                      ; 12
}

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memset(ptr, i32, i64)
declare i32 @sched_yield()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_destroy(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_destroy(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; Returns null without memory. If the system grants fewer threads, the pool makes do with those.
define ptr @tw_pool_create(i64 %threads) #0 {
entry:
  %past = getelementptr %Pool, ptr null, i64 0, i32 12, i64 %threads
  %size = ptrtoint ptr %past to i64
  %pool = call ptr @aligned_alloc(i64 128, i64 %size)
  %none = icmp eq ptr %pool, null
  br i1 %none, label %out, label %init
init:
  call ptr @memset(ptr %pool, i32 0, i64 %size)
  %parallel = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store ptr @tw_parallel, ptr %parallel
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  br label %next
next:
  %n = phi i64 [1, %init], [%n.next, %start]
  %wanted = icmp slt i64 %n, %threads
  br i1 %wanted, label %start, label %done
start:
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %n
  %handle = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %owner = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %number = getelementptr %Slot, ptr %slot, i64 0, i32 3
  store ptr %pool, ptr %owner
  store i64 %n, ptr %number
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @tw_worker, ptr %slot)
  %n.next = add i64 %n, 1
  %started = icmp eq i32 %error, 0
  br i1 %started, label %next, label %done
done:
  store i64 %n, ptr %pool
  br label %out
out:
  ret ptr %pool
}

define void @tw_pool_destroy(ptr %pool) #0 {
entry:
  %threads = load i64, ptr %pool
  %stopping = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store atomic i64 1, ptr %stopping seq_cst, align 8
  call void @tw_announce(ptr %pool)
  br label %next
next:
  %n = phi i64 [1, %entry], [%n.next, %join]
  %more = icmp slt i64 %n, %threads
  br i1 %more, label %join, label %done
join:
  %place = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %n, i32 1
  %handle = load i64, ptr %place
  call i32 @pthread_join(i64 %handle, ptr null)
  %n.next = add i64 %n, 1
  br label %next
done:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_mutex_destroy(ptr %mutex)
  call i32 @pthread_cond_destroy(ptr %condition)
  call void @free(ptr %pool)
  ret void
}

; Runs function(frame, begin, end, thread) over the tasks 0..count, and returns when all are done.
define internal void @tw_parallel(ptr %pool, ptr %function, ptr %frame, i64 %count) noinline #0 {
entry:
  %threads = load i64, ptr %pool
  %alone = icmp eq i64 %threads, 1
  %beyond.two = sub i64 %count, 2
  %unfit = icmp ugt i64 %beyond.two, 2147483645
  %direct = or i1 %alone, %unfit
  br i1 %direct, label %serial, label %publish
serial:
  call void %function(ptr %frame, i64 0, i64 %count, i64 0)
  ret void
publish:
  %function.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %frame.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 8
  store ptr %function, ptr %function.at
  store ptr %frame, ptr %frame.at
  store atomic i64 %count, ptr %unfinished monotonic, align 8
  br label %deal
deal:
  %n = phi i64 [0, %publish], [%n.next, %deal]
  %begin = phi i64 [0, %publish], [%end, %deal]
  %n.next = add i64 %n, 1
  %share = mul i64 %count, %n.next
  %end = udiv i64 %share, %threads
  %high = shl i64 %end, 32
  %range = or i64 %high, %begin
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %n
  store atomic i64 %range, ptr %slot release, align 8
  %more = icmp slt i64 %n.next, %threads
  br i1 %more, label %deal, label %work
work:
  call void @tw_announce(ptr %pool)
  call void @tw_drain(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [1, %work], [%spins.next, %rest]
  %left = load atomic i64, ptr %unfinished acquire, align 8
  %over = icmp eq i64 %left, 0
  br i1 %over, label %done, label %rest
rest:
  call void @tw_rest(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %wait
done:
  ret void
}

; Starts a new epoch, and wakes any thread that sleeps.
define internal void @tw_announce(ptr %pool) #0 {
entry:
  %epoch = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %old = atomicrmw add ptr %epoch, i64 1 seq_cst
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %none = icmp eq i64 %asleep, 0
  br i1 %none, label %done, label %wake
wake:
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %done
done:
  ret void
}

; Claims and runs tasks until no range has any. The job's fields are read only after a claim,
; because a job cannot end, nor the next begin, while a claimed task is unfinished.
define internal void @tw_drain(ptr %pool, i64 %thread) noinline #0 {
entry:
  %threads = load i64, ptr %pool
  %function.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %frame.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 8
  br label %visit
visit:
  %distance = phi i64 [0, %entry], [%distance.next, %onward]
  %around = add i64 %thread, %distance
  %whose = urem i64 %around, %threads
  %own = icmp eq i64 %distance, 0
  %slot = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %whose
  br label %look
look:
  %range = load atomic i64, ptr %slot monotonic, align 8
  %next = and i64 %range, 4294967295
  %end = lshr i64 %range, 32
  %left = sub i64 %end, %next
  %empty = icmp eq i64 %left, 0
  br i1 %empty, label %onward, label %claim
claim:
  %rounded = add i64 %left, 3
  %size = lshr i64 %rounded, 2
  %from.front = add i64 %range, %size
  %size.high = shl i64 %size, 32
  %from.back = sub i64 %range, %size.high
  %rest = select i1 %own, i64 %from.front, i64 %from.back
  %swap = cmpxchg ptr %slot, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %end, %size
  %first = select i1 %own, i64 %next, i64 %back
  %last = add i64 %first, %size
  %function = load ptr, ptr %function.at
  %frame = load ptr, ptr %frame.at
  call void %function(ptr %frame, i64 %first, i64 %last, i64 %thread)
  %before = atomicrmw sub ptr %unfinished, i64 %size release
  br label %look
onward:
  %distance.next = add i64 %distance, 1
  %more = icmp slt i64 %distance.next, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}

; Spins once. Every 64th time it yields the core to a thread that has work.
define internal void @tw_rest(i64 %spins) #0 {
entry:
  call void @tw_pause()
  %phase = and i64 %spins, 63
  %turn = icmp eq i64 %phase, 0
  br i1 %turn, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

define internal ptr @tw_worker(ptr %slot) #0 {
entry:
  %owner = getelementptr %Slot, ptr %slot, i64 0, i32 2
  %number = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %pool = load ptr, ptr %owner
  %thread = load i64, ptr %number
  %stopping = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %epoch = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %mutex = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 11
  br label %spin
spin:
  %seen = phi i64 [0, %entry], [%seen, %rest], [%seen, %awake], [%now, %work]
  %spins = phi i64 [1, %entry], [%spins.next, %rest], [1, %awake], [1, %work]
  %now = load atomic i64, ptr %epoch acquire, align 8
  %same = icmp eq i64 %now, %seen
  br i1 %same, label %rest, label %news
rest:
  call void @tw_rest(i64 %spins)
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, 16384  ; about half a millisecond
  br i1 %patient, label %spin, label %retire
retire:
  call i32 @pthread_mutex_lock(ptr %mutex)
  %fewer = atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %doze
doze:
  %latest = load atomic i64, ptr %epoch seq_cst, align 8
  %quiet = icmp eq i64 %latest, %seen
  br i1 %quiet, label %sleep, label %awake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %doze
awake:
  %more = atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %spin
news:
  %stop = load atomic i64, ptr %stopping acquire, align 8
  %go.on = icmp eq i64 %stop, 0
  br i1 %go.on, label %work, label %done
work:
  call void @tw_drain(ptr %pool, i64 %thread)
  br label %spin
done:
  ret ptr null
}
