"""Infrastructure that every package uses: the cache, atomic writes, threads, logging and errors."""
