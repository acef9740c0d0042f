"""What every layer may use.

libraries                which library an array belongs to, and the table of adapters
threads, thread_limits   how many threads a call may use, and how threadpoolctl limits that
lock, imports, caches    the lock around compiling, late imports, a bounded dictionary and a table for interning
code_cache, own_source   machine code on disk, and the digest of actkit that is in its keys
dynamo                   keeps `torch.compile` out of a running call
vectorcall               lets Python call a kernel without packing its arguments
"""
