// Preloaded into a server, to count its syncs and make each one take longer.
// BENCH_DISK names a file that holds a `struct shared`, which disk.py maps too.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

static struct shared { _Atomic uint64_t syncs, delay_us; } *disk;

__attribute__((constructor)) static void map_disk(void) {
  int file = open(getenv("BENCH_DISK"), O_RDWR);
  disk = mmap(NULL, sizeof *disk, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (disk == MAP_FAILED) abort();
  close(file);
}

// O_SYNC includes the bit of O_DSYNC.
static int writes_through(int file) { return fcntl(file, F_GETFL) & O_DSYNC; }

#define WRAP(type, name, parameters, arguments, is_sync) \
  type name parameters {                                 \
    static __typeof__(&name) real;                       \
    if (!real) real = dlsym(RTLD_NEXT, #name);           \
    type result = real arguments;                        \
    if (result >= 0 && disk && (is_sync)) {              \
      disk->syncs++;                                     \
      if (disk->delay_us) usleep(disk->delay_us);        \
    }                                                    \
    return result;                                       \
  }

WRAP(int, fsync, (int file), (file), 1)
WRAP(int, fdatasync, (int file), (file), 1)
WRAP(int, msync, (void *start, size_t size, int flags), (start, size, flags), flags & MS_SYNC)
WRAP(ssize_t, write, (int file, const void *data, size_t size), (file, data, size), writes_through(file))
WRAP(ssize_t, writev, (int file, const struct iovec *parts, int count), (file, parts, count),
     writes_through(file))
WRAP(ssize_t, pwrite, (int file, const void *data, size_t size, off_t at), (file, data, size, at),
     writes_through(file))
WRAP(ssize_t, pwritev, (int file, const struct iovec *parts, int count, off_t at), (file, parts, count, at),
     writes_through(file))
WRAP(ssize_t, pwritev2, (int file, const struct iovec *parts, int count, off_t at, int flags),
     (file, parts, count, at, flags), flags & (RWF_DSYNC | RWF_SYNC) || writes_through(file))

ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
ssize_t pwritev64(int, const struct iovec *, int, off64_t) __attribute__((alias("pwritev")));
ssize_t pwritev64v2(int, const struct iovec *, int, off64_t, int) __attribute__((alias("pwritev2")));
