"""Process-level support: threads, timers, the allocator and JIT options."""
