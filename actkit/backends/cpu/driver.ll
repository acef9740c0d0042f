; What runs any tile function over a whole array. A job is a table of 64-bit words, laid out by driver.py:
; the header, then an Axis for each axis, an Array for each array, and strides[1 + axes][arrays].
; The $names are addresses and offsets in the running interpreter.

%Job = type { i64, i64, i64, ptr, i64, i64, i64, i64, i64, i64, i64 }
;             next active tiles tile arrays axes inputs words scratch mode checked
%Axis = type { i64, i64, i64 }        ; length, length of a tile, tiles
%Array = type { ptr, i64, i64, i64 }  ; data, its extent below and above, a number shared by arrays of one layout

; Claim and compute up to %budget tiles. True if it stopped for that reason.
define i64 @work(ptr %job, ptr %scratch, i64 %budget) nounwind {
entry:
  %header = load %Job, ptr %job
  %tiles = extractvalue %Job %header, 2
  %tile = extractvalue %Job %header, 3
  %arrays = extractvalue %Job %header, 4
  %axes = extractvalue %Job %header, 5
  %axis.table = getelementptr %Job, ptr %job, i64 1
  %array.table = getelementptr %Axis, ptr %axis.table, i64 %axes
  %strides = getelementptr %Array, ptr %array.table, i64 %arrays
  %pointers = alloca ptr, i64 %arrays
  %extents = alloca i64, i64 %axes
  %active = getelementptr %Job, ptr %job, i64 0, i32 1
  %joined = atomicrmw add ptr %active, i64 1 seq_cst
  br label %claim
claim:
  %left = phi i64 [%budget, %entry], [%fewer, %compute]
  %index = atomicrmw add ptr %job, i64 1 seq_cst
  %exists = icmp slt i64 %index, %tiles
  br i1 %exists, label %axis, label %leave
axis:
  %a = phi i64 [0, %claim], [%a.next, %axis.done]
  %rest = phi i64 [%index, %claim], [%outer, %axis.done]
  %axis.at = getelementptr %Axis, ptr %axis.table, i64 %a
  %this = load %Axis, ptr %axis.at
  %length = extractvalue %Axis %this, 0
  %piece = extractvalue %Axis %this, 1
  %pieces = extractvalue %Axis %this, 2
  %outer = udiv i64 %rest, %pieces
  %which = urem i64 %rest, %pieces
  %start = mul i64 %which, %piece
  %remaining = sub i64 %length, %start
  %extent = call i64 @llvm.smin.i64(i64 %remaining, i64 %piece)
  %extent.at = getelementptr i64, ptr %extents, i64 %a
  store i64 %extent, ptr %extent.at
  %a.next = add i64 %a, 1
  %skip = mul i64 %a.next, %arrays
  %axis.strides = getelementptr i64, ptr %strides, i64 %skip
  %first = icmp eq i64 %a, 0
  br label %array
array:
  %i = phi i64 [0, %axis], [%i.next, %array]
  %data.at = getelementptr %Array, ptr %array.table, i64 %i
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %i
  %from = select i1 %first, ptr %data.at, ptr %pointer.at
  %pointer = load ptr, ptr %from
  %stride.at = getelementptr i64, ptr %axis.strides, i64 %i
  %stride = load i64, ptr %stride.at
  %distance = mul i64 %start, %stride
  %moved = getelementptr i8, ptr %pointer, i64 %distance
  store ptr %moved, ptr %pointer.at
  %i.next = add i64 %i, 1
  %more.arrays = icmp slt i64 %i.next, %arrays
  br i1 %more.arrays, label %array, label %axis.done
axis.done:
  %more.axes = icmp slt i64 %a.next, %axes
  br i1 %more.axes, label %axis, label %compute
compute:
  %columns = load i64, ptr %extents
  %rows.at = getelementptr i64, ptr %extents, i64 1
  %rows = load i64, ptr %rows.at
  call void %tile(ptr %pointers, ptr %strides, i64 %rows, i64 %columns, ptr %scratch)
  %fewer = sub i64 %left, 1
  %spent = icmp eq i64 %fewer, 0
  br i1 %spent, label %leave, label %claim
leave:
  %gone = atomicrmw sub ptr %active, i64 1 seq_cst
  %unfinished = zext i1 %exists to i64
  ret i64 %unfinished
}

; Let no more tiles be claimed, and wait a little for those that are. Gives the number of threads still at work.
define i64 @close(ptr %job) nounwind {
entry:
  store atomic i64 4611686018427387904, ptr %job seq_cst, align 8
  %active = getelementptr %Job, ptr %job, i64 0, i32 1
  br label %wait
wait:
  %spins = phi i64 [100000, %entry], [%fewer, %wait]
  %count = load atomic i64, ptr %active seq_cst, align 8
  %fewer = sub i64 %spins, 1
  %both = mul i64 %count, %fewer
  %again = icmp ne i64 %both, 0
  br i1 %again, label %wait, label %done
done:
  ret i64 %count
}

; The Python function launch(job, *arrays), which gives the last array. Unless the job is `checked` already, it gives
; NotImplemented for an output that is read-only or may overlap another array. Mode 0 runs a copy of the job here;
; 1 does so without the GIL; 2 only fills in the job's pointers.
define ptr @launch(ptr %self, ptr %args, i64 %count) nounwind {
entry:
  %table.object = load ptr, ptr %args
  %table.at = getelementptr i8, ptr %table.object, i64 $data_offset
  %table = load ptr, ptr %table.at
  %header = load %Job, ptr %table
  %arrays = extractvalue %Job %header, 4
  %axes = extractvalue %Job %header, 5
  %inputs = extractvalue %Job %header, 6
  %words = extractvalue %Job %header, 7
  %scratch.bytes = extractvalue %Job %header, 8
  %mode = extractvalue %Job %header, 9
  %checked = extractvalue %Job %header, 10
  %trusted = icmp ne i64 %checked, 0
  %copy = alloca i64, i64 %words
  %scratch = alloca i8, i64 %scratch.bytes, align 64
  br label %copying
copying:
  %w = phi i64 [0, %entry], [%w.next, %copying]
  %word.from = getelementptr i64, ptr %table, i64 %w
  %word.to = getelementptr i64, ptr %copy, i64 %w
  %word = load i64, ptr %word.from
  store i64 %word, ptr %word.to
  %w.next = add i64 %w, 1
  %more.words = icmp slt i64 %w.next, %words
  br i1 %more.words, label %copying, label %copied
copied:
  %deferred = icmp eq i64 %mode, 2
  %job = select i1 %deferred, ptr %table, ptr %copy
  %axis.table = getelementptr %Job, ptr %job, i64 1
  %array.table = getelementptr %Axis, ptr %axis.table, i64 %axes
  br label %bind
bind:
  %i = phi i64 [0, %copied], [%i.next, %bound]
  %i.next = add i64 %i, 1
  %object.at = getelementptr ptr, ptr %args, i64 %i.next
  %object = load ptr, ptr %object.at
  %data.at = getelementptr i8, ptr %object, i64 $data_offset
  %data = load ptr, ptr %data.at
  %mine.at = getelementptr %Array, ptr %array.table, i64 %i
  store ptr %data, ptr %mine.at
  %is.input = icmp slt i64 %i, %inputs
  %skip = or i1 %is.input, %trusted
  br i1 %skip, label %bound, label %output
output:
  %flags.at = getelementptr i8, ptr %object, i64 $flags_offset
  %flags = load i32, ptr %flags.at
  %writable.bit = and i32 %flags, 1024
  %writable = icmp ne i32 %writable.bit, 0
  %mine = load %Array, ptr %mine.at
  %below = extractvalue %Array %mine, 1
  %above = extractvalue %Array %mine, 2
  %layout = extractvalue %Array %mine, 3
  %low = getelementptr i8, ptr %data, i64 %below
  %high = getelementptr i8, ptr %data, i64 %above
  br i1 %writable, label %earlier, label %return
earlier:
  %j = phi i64 [0, %output], [%j.next, %compare]
  %more.earlier = icmp slt i64 %j, %i
  br i1 %more.earlier, label %compare, label %bound
compare:
  %j.next = add i64 %j, 1
  %other.at = getelementptr %Array, ptr %array.table, i64 %j
  %other = load %Array, ptr %other.at
  %other.data = extractvalue %Array %other, 0
  %other.below = extractvalue %Array %other, 1
  %other.above = extractvalue %Array %other, 2
  %other.layout = extractvalue %Array %other, 3
  %other.low = getelementptr i8, ptr %other.data, i64 %other.below
  %other.high = getelementptr i8, ptr %other.data, i64 %other.above
  %before = icmp ule ptr %other.high, %low
  %after = icmp uge ptr %other.low, %high
  %apart = or i1 %before, %after
  %same.data = icmp eq ptr %other.data, %data
  %same.layout = icmp eq i64 %other.layout, %layout
  %in.place = and i1 %same.data, %same.layout
  %safe = or i1 %apart, %in.place
  br i1 %safe, label %earlier, label %return
bound:
  %more.arrays = icmp slt i64 %i.next, %arrays
  br i1 %more.arrays, label %bind, label %run
run:
  switch i64 %mode, label %return [i64 0, label %holding  i64 1, label %releasing]
holding:
  %held = call i64 @work(ptr %job, ptr %scratch, i64 -1)
  br label %return
releasing:
  %thread = call ptr $PyEval_SaveThread()
  %released = call i64 @work(ptr %job, ptr %scratch, i64 -1)
  call void $PyEval_RestoreThread(ptr %thread)
  br label %return
return:
  %result = phi ptr [%self, %output], [%self, %compare], [%object, %run], [%object, %holding], [%object, %releasing]
  call void $Py_IncRef(ptr %result)
  ret ptr %result
}

declare i64 @llvm.smin.i64(i64, i64)
