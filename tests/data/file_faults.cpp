// Preloaded into the command, this makes its file calls under one folder go wrong.
//
//   FAULT_ROOT   the folder
//   FAULT        an errno's number, "kill" or "stop"
//   FAULT_AT     which call, from 1; without it, every one
//   FAULT_CALL   only calls of this name count, or with "change" only those that change something
//
// Each fault is reported on standard error.
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define REAL(name) reinterpret_cast<decltype(&::name)>(dlsym(RTLD_NEXT, #name))

namespace {

constexpr int MAX_FILES = 4096;
std::atomic<bool> watched[MAX_FILES];
std::atomic<int> calls;

bool is_set_to(const char* variable, const char* text) {
  return getenv(variable) && strcmp(getenv(variable), text) == 0;
}

bool is_watched(int file) { return file >= 0 && file < MAX_FILES && watched[file]; }

bool is_watched(const char* path) {
  const char* const root = getenv("FAULT_ROOT");
  const char* volatile maybe_null = path;
  return root && maybe_null && strncmp(path, root, strlen(root)) == 0;
}

bool is_due(const char* call, bool changes) {
  const bool counts = !getenv("FAULT_CALL") || is_set_to("FAULT_CALL", call) ||
                      (changes && is_set_to("FAULT_CALL", "change"));
  return counts && (!getenv("FAULT_AT") || ++calls == atoi(getenv("FAULT_AT")));
}

int fail(const char* call) {
  fprintf(stderr, "fault in %s\n", call);
  if (is_set_to("FAULT", "kill")) raise(SIGKILL);
  if (is_set_to("FAULT", "stop")) raise(SIGSTOP);
  errno = atoi(getenv("FAULT"));
  return -1;
}

}  // namespace

#define WRAP(Result, name, changes, subject, parameters, ...)              \
  extern "C" Result name parameters {                                      \
    if (is_watched(subject) && is_due(#name, changes)) return fail(#name); \
    return REAL(name)(__VA_ARGS__);                                        \
  }

WRAP(int, mkdir, true, path, (const char* path, mode_t mode), path, mode)
WRAP(int, rmdir, true, path, (const char* path), path)
WRAP(int, unlink, true, path, (const char* path), path)
WRAP(int, rename, true, from, (const char* from, const char* to), from, to)
WRAP(int, flock, true, file, (int file, int operation), file, operation)
WRAP(int, ftruncate64, true, file, (int file, off64_t length), file, length)
WRAP(int, futimens, true, file, (int file, const timespec times[2]), file, times)
WRAP(ssize_t, read, false, file, (int file, void* bytes, size_t count), file, bytes, count)

extern "C" int statx(int file, const char* path, int flags, unsigned mask, struct statx* facts) {
  if ((is_watched(file) || is_watched(path)) && is_due("statx", false)) return fail("statx");
  return REAL(statx)(file, path, flags, mask, facts);
}

extern "C" DIR* opendir(const char* path) {
  if (is_watched(path) && is_due("opendir", false) && fail("opendir")) return nullptr;
  return REAL(opendir)(path);
}

// A write that goes wrong leaves some of its bytes.
extern "C" ssize_t write(int file, const void* bytes, size_t count) {
  if (!is_watched(file) || !is_due("write", true)) return REAL(write)(file, bytes, count);
  REAL(write)(file, bytes, getpid() * 7919L % (count + 1));
  return fail("write");
}

extern "C" int open64(const char* path, int flags, ...) {
  __builtin_va_list rest;
  __builtin_va_start(rest, flags);
  const int mode = __builtin_va_arg(rest, int);
  __builtin_va_end(rest);
  if (is_watched(path) && is_due("open", flags & O_ACCMODE)) return fail("open");
  const int file = REAL(open64)(path, flags, mode);
  if (file >= 0 && file < MAX_FILES) watched[file] = is_watched(path);
  return file;
}

extern "C" int close(int file) {
  if (is_watched(file)) watched[file] = false;
  return REAL(close)(file);
}
