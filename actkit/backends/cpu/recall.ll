; The Python function recall(known, args, keywords, *context). Reading an array's layout costs Python more than a
; small kernel takes to run, so this does it: it spells the call as bytes, from each NumPy array's dtype, shape and
; strides and from the address of every other value. If the dict `known` has a tuple for those bytes, its first item
; is called with the arrays. Gives that result, or else the bytes, which are empty for a call with too many values.

%NumPyArray = type { [$header_bytes x i8], ptr, i32, ptr, ptr, ptr, ptr }  ; data, nd, shape, strides, base, dtype

define ptr @recall(ptr %not.implemented, ptr %argv, i64 %argc) nounwind {
entry:
  %words = alloca [1600 x i64]  ; 12 values of 64 axes fit
  %arrays = alloca [12 x ptr]
  %position = alloca i64
  %name.at = alloca ptr
  %value.at = alloca ptr
  store i64 0, ptr %position
  store ptr null, ptr %name.at
  %given = load [5 x ptr], ptr %argv
  %known = extractvalue [5 x ptr] %given, 0
  %args = extractvalue [5 x ptr] %given, 1
  %keywords = extractvalue [5 x ptr] %given, 2
  %context.at = getelementptr ptr, ptr %argv, i64 3
  %context = load [2 x ptr], ptr %context.at
  store [2 x ptr] %context, ptr %words
  %first = getelementptr i64, ptr %words, i64 2
  %positional = call i64 $PyTuple_Size(ptr %args)
  %named = call i64 $PyDict_Size(ptr %keywords)
  %total = add i64 %positional, %named
  %fits = icmp ule i64 %total, 12
  br i1 %fits, label %next, label %look
next:
  %i = phi i64 [0, %entry], [%i.next, %other], [%i.next, %axis]
  %to = phi ptr [%first, %entry], [%body, %other], [%pair.at, %axis]
  %count = phi i64 [0, %entry], [%count, %other], [%count.next, %axis]
  %i.next = add i64 %i, 1
  %body = getelementptr i64, ptr %to, i64 3
  %more = icmp ult i64 %i, %total
  br i1 %more, label %fetch, label %look
fetch:
  %is.positional = icmp ult i64 %i, %positional
  br i1 %is.positional, label %by.position, label %by.name
by.position:
  %item = call ptr $PyTuple_GetItem(ptr %args, i64 %i)
  store ptr %item, ptr %value.at
  br label %fetched
by.name:
  %ignored = call i32 $PyDict_Next(ptr %keywords, ptr %position, ptr %name.at, ptr %value.at)
  br label %fetched
fetched:
  %name = load ptr, ptr %name.at
  store ptr %name, ptr %to
  %what.at = getelementptr i64, ptr %to, i64 1
  %rank.at = getelementptr i64, ptr %to, i64 2
  %value = load ptr, ptr %value.at
  %type.at = getelementptr i8, ptr %value, i64 $type_offset
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, $ndarray
  br i1 %is.array, label %array, label %other
other:
  store ptr %value, ptr %what.at
  store i64 -1, ptr %rank.at
  br label %next
array:
  %array.at = getelementptr ptr, ptr %arrays, i64 %count
  store ptr %value, ptr %array.at
  %count.next = add i64 %count, 1
  %fields = load %NumPyArray, ptr %value
  %nd = extractvalue %NumPyArray %fields, 2
  %shape = extractvalue %NumPyArray %fields, 3
  %strides = extractvalue %NumPyArray %fields, 4
  %dtype = extractvalue %NumPyArray %fields, 6
  %rank = sext i32 %nd to i64
  store ptr %dtype, ptr %what.at
  store i64 %rank, ptr %rank.at
  br label %axis
axis:
  %a = phi i64 [0, %array], [%a.next, %copy]
  %pair.at = getelementptr [2 x i64], ptr %body, i64 %a
  %more.axes = icmp slt i64 %a, %rank
  br i1 %more.axes, label %copy, label %next
copy:
  %length.at = getelementptr i64, ptr %shape, i64 %a
  %stride.at = getelementptr i64, ptr %strides, i64 %a
  %length = load i64, ptr %length.at
  %stride = load i64, ptr %stride.at
  %second.at = getelementptr i64, ptr %pair.at, i64 1
  store i64 %length, ptr %pair.at
  store i64 %stride, ptr %second.at
  %a.next = add i64 %a, 1
  br label %axis
look:
  %end = phi ptr [%words, %entry], [%to, %next]
  %passed = phi i64 [0, %entry], [%count, %next]
  %start.address = ptrtoint ptr %words to i64
  %end.address = ptrtoint ptr %end to i64
  %size = sub i64 %end.address, %start.address
  %key = call ptr $PyBytes_FromStringAndSize(ptr %words, i64 %size)
  %no.memory = icmp eq ptr %key, null
  br i1 %no.memory, label %unknown, label %find
find:
  %found = call ptr $PyDict_GetItem(ptr %known, ptr %key)
  %missing = icmp eq ptr %found, null
  br i1 %missing, label %unknown, label %replay
replay:
  call void $Py_IncRef(ptr %found)  ; another thread may empty the dict meanwhile
  %function = call ptr $PyTuple_GetItem(ptr %found, i64 0)
  %result = call ptr $PyObject_Vectorcall(ptr %function, ptr %arrays, i64 %passed, ptr null)
  call void $Py_DecRef(ptr %found)
  %refused = icmp eq ptr %result, %not.implemented
  %dropped = select i1 %refused, ptr %result, ptr %key
  %kept = select i1 %refused, ptr %key, ptr %result
  call void $Py_DecRef(ptr %dropped)
  ret ptr %kept
unknown:
  ret ptr %key
}
