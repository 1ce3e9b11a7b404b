/* Preloaded into a test's own process, to record what it does to the files in one folder and to make that fail.
 *
 * DISK_FOLDER  the folder
 * DISK_TRACE   a file that gets a record of each call that succeeds
 * DISK_FAULT   a file; while it holds "w", "s" or "b", writes, syncs or both fail with EIO. With "h", syncs hang
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int open_setting(const char *variable, int flags) {
  const char *path = getenv(variable);
  return path ? syscall(SYS_openat, AT_FDCWD, path, flags) : -1;
}

/* The name within the folder, which is "" for the folder itself; NULL for any other file. */
static const char *name_of(const char *path) {
  const char *folder = getenv("DISK_FOLDER");
  size_t size = strlen(folder);
  if (strncmp(path, folder, size) || (path[size] && path[size] != '/')) return NULL;
  return path + size + (path[size] == '/');
}

static const char *name_of_descriptor(int descriptor) {
  static __thread char path[1024];
  char link[40];
  sprintf(link, "/proc/self/fd/%d", descriptor);
  ssize_t size = readlink(link, path, sizeof path - 1);
  path[size < 0 ? 0 : size] = 0;
  return name_of(path);
}

static void record(char call, const char *name, int64_t number, const void *data, int64_t size) {
  int trace = name ? open_setting("DISK_TRACE", O_WRONLY | O_APPEND) : -1;
  if (trace < 0) return;
  struct __attribute__((packed)) { char call, name[15]; int64_t number, size; } head = {call, "", number, size};
  strncpy(head.name, name, sizeof head.name);
  struct iovec parts[] = {{&head, sizeof head}, {(void *)data, size}};
  syscall(SYS_writev, trace, parts, 2);
  close(trace);
}

static char fault(void) {
  char kind = 0;
  int file = open_setting("DISK_FAULT", O_RDONLY);
  if (file >= 0 && (read(file, &kind, 1), 1)) close(file);
  return kind;
}

static int fails(const char *name, char call) {
  while (name && call == 's' && fault() == 'h') usleep(10000);
  if (!name || (fault() != call && fault() != 'b')) return 0;
  errno = EIO;
  return 1;
}

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
  const char *name = name_of_descriptor(descriptor);
  if (fails(name, 'w')) return -1;
  ssize_t written = REAL(pwrite)(descriptor, data, size, offset);
  if (written > 0) record(fcntl(descriptor, F_GETFL) & O_DSYNC ? 'D' : 'w', name, offset, data, written);
  return written;
}

ssize_t pwritev(int descriptor, const struct iovec *parts, int count, off_t offset) {
  ssize_t total = 0;
  for (int i = 0; i < count; i++) {
    ssize_t written = pwrite(descriptor, parts[i].iov_base, parts[i].iov_len, offset + total);
    if (written < 0) return total ? total : -1;
    total += written;
    if ((size_t)written < parts[i].iov_len) break;
  }
  return total;
}

ssize_t writev(int descriptor, const struct iovec *parts, int count) {
  if (!name_of_descriptor(descriptor)) return REAL(writev)(descriptor, parts, count);
  ssize_t written = pwritev(descriptor, parts, count, lseek(descriptor, 0, SEEK_CUR));
  if (written > 0) lseek(descriptor, written, SEEK_CUR);
  return written;
}

ssize_t write(int descriptor, const void *data, size_t size) {
  if (!name_of_descriptor(descriptor)) return REAL(write)(descriptor, data, size);
  return writev(descriptor, &(struct iovec){(void *)data, size}, 1);
}

static int sync_with(int (*real)(int), int descriptor) {
  const char *name = name_of_descriptor(descriptor);
  if (fails(name, 's') || real(descriptor)) return -1;
  record('s', name, 0, NULL, 0);
  return 0;
}

int fsync(int descriptor) { return sync_with(REAL(fsync), descriptor); }

int fdatasync(int descriptor) { return sync_with(REAL(fdatasync), descriptor); }

int ftruncate(int descriptor, off_t size) {
  record('t', name_of_descriptor(descriptor), size, NULL, 0);
  return REAL(ftruncate)(descriptor, size);
}

int posix_fallocate(int descriptor, off_t offset, off_t size) {
  int error = REAL(posix_fallocate)(descriptor, offset, size);
  if (!error) record('t', name_of_descriptor(descriptor), lseek(descriptor, 0, SEEK_END), NULL, 0);
  return error;
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  if (flags & O_CREAT && name_of(path) && access(path, F_OK)) record('c', name_of(path), 0, NULL, 0);
  return REAL(open64)(path, flags, mode);
}

int rename(const char *source, const char *target) {
  if (name_of(target)) record('r', name_of(source), 0, name_of(target), strlen(name_of(target)));
  return REAL(rename)(source, target);
}

ssize_t pwrite64(int, const void *, size_t, off64_t) __attribute__((alias("pwrite")));
ssize_t pwritev64(int, const struct iovec *, int, off64_t) __attribute__((alias("pwritev")));
int ftruncate64(int, off64_t) __attribute__((alias("ftruncate")));
int posix_fallocate64(int, off64_t, off64_t) __attribute__((alias("posix_fallocate")));
