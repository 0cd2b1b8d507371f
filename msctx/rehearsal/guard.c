/* Preloaded into a rehearsal: refuses every change under the job's own paths, from Python, C++ or a child process.
 *
 * MSCTX_GUARDED lists those paths, one a line, and is read at each call: a script may bring a config of its own.
 * MSCTX_REHEARSAL is the rehearsal's folder, which may lie among them. Refusals are listed there, in refused.txt.
 */
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ENTRY = 0, FOLLOWS_LINK = 1, TAKES_CONTENTS = 2 };

static int is_within(const char *path, size_t length, const char *folder, size_t folder_length) {
  return length >= folder_length && !strncmp(path, folder, folder_length) &&
         (length == folder_length || path[folder_length] == '/');
}

static int is_guarded(const char *path, int kind) {
  const char *own = getenv("MSCTX_REHEARSAL"), *line = getenv("MSCTX_GUARDED");
  size_t length = strlen(path);
  if (!own || !line || is_within(path, length, own, strlen(own))) return 0;
  for (size_t size; *line; line += size + (line[size] != 0)) {
    size = strcspn(line, "\n");
    if (size && is_within(path, length, line, size)) return 1;
    if (size && (kind & TAKES_CONTENTS) && is_within(line, size, path, length)) return 1;
  }
  return 0;
}

/* The entry that `path` names: its folder is resolved, and its own name is kept. */
static int locate(int folder, const char *path, char *entry) {
  char full[PATH_MAX + 32];
  if (path[0] == '/') snprintf(full, sizeof full, "/.%s", path);
  else if (folder == AT_FDCWD) snprintf(full, sizeof full, "./%s", path);
  else snprintf(full, sizeof full, "/proc/self/fd/%d/%s", folder, path);
  for (size_t end = strlen(full); end > 3 && full[end - 1] == '/'; end--) full[end - 1] = 0;
  char *name = strrchr(full, '/');
  *name++ = 0;
  if (!realpath(full, entry) || strlen(entry) + strlen(name) + 2 > PATH_MAX) return 0;
  strcat(strcat(entry, entry[1] ? "/" : ""), name);
  return 1;
}

static void report(const char *path) {
  char file[PATH_MAX];
  snprintf(file, sizeof file, "%s/refused.txt", getenv("MSCTX_REHEARSAL"));
  int list = syscall(SYS_openat, AT_FDCWD, file, O_WRONLY | O_CREAT | O_APPEND, 0644);
  dprintf(list, "%s\n", path);
  close(list);
}

static int refuses(int folder, const char *path, int kind) {
  char entry[PATH_MAX], target[PATH_MAX];
  int saved = errno;
  int refused = path && locate(folder, path, entry) &&
                (is_guarded(entry, kind) || ((kind & FOLLOWS_LINK) && realpath(entry, target) && is_guarded(target, kind)));
  if (refused && !strstr(entry, "/__pycache__")) report(entry); /* Python does without its cache */
  errno = refused ? EROFS : saved;
  return refused;
}

static int refuses_open(int folder, const char *path, int flags) {
  return (flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)) && refuses(folder, path, FOLLOWS_LINK);
}

/* Making what is there already, or removing what is not, fails by itself and changes nothing. */
static int exists(int folder, const char *path) { return !faccessat(folder, path, F_OK, AT_SYMLINK_NOFOLLOW); }
static int refuses_new(int folder, const char *path) { return !exists(folder, path) && refuses(folder, path, ENTRY); }
static int refuses_old(int folder, const char *path, int kind) { return exists(folder, path) && refuses(folder, path, kind); }

static int refuses_move(int from_folder, const char *from, int to_folder, const char *to) {
  return refuses_old(from_folder, from, TAKES_CONTENTS) || refuses(to_folder, to, ENTRY);
}

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define GUARD(name, parameters, arguments, test) \
  int name parameters { return test ? -1 : NEXT(name) arguments; }
#define GUARD_OPEN(name, folder, parameters, arguments)  \
  int name parameters {                                  \
    va_list rest;                                        \
    va_start(rest, flags);                               \
    int mode = va_arg(rest, int);                        \
    va_end(rest);                                        \
    return refuses_open(folder, path, flags) ? -1 : NEXT(name) arguments; \
  }
#define GUARD_STREAM(name)                                                                   \
  FILE *name(const char *path, const char *mode) {                                           \
    return strpbrk(mode, "wa+") && refuses(AT_FDCWD, path, FOLLOWS_LINK) ? NULL : NEXT(name)(path, mode); \
  }

typedef const char *Path;
GUARD_OPEN(open, AT_FDCWD, (Path path, int flags, ...), (path, flags, mode))
GUARD_OPEN(open64, AT_FDCWD, (Path path, int flags, ...), (path, flags, mode))
GUARD_OPEN(openat, at, (int at, Path path, int flags, ...), (at, path, flags, mode))
GUARD_OPEN(openat64, at, (int at, Path path, int flags, ...), (at, path, flags, mode))
GUARD_STREAM(fopen)
GUARD_STREAM(fopen64)
GUARD(creat, (Path path, mode_t mode), (path, mode), refuses(AT_FDCWD, path, FOLLOWS_LINK))
GUARD(creat64, (Path path, mode_t mode), (path, mode), refuses(AT_FDCWD, path, FOLLOWS_LINK))
GUARD(truncate, (Path path, off_t size), (path, size), refuses_old(AT_FDCWD, path, FOLLOWS_LINK))
GUARD(truncate64, (Path path, off64_t size), (path, size), refuses_old(AT_FDCWD, path, FOLLOWS_LINK))
GUARD(chmod, (Path path, mode_t mode), (path, mode), refuses_old(AT_FDCWD, path, FOLLOWS_LINK))
GUARD(fchmodat, (int at, Path path, mode_t mode, int flags), (at, path, mode, flags), refuses_old(at, path, FOLLOWS_LINK))
GUARD(mkdir, (Path path, mode_t mode), (path, mode), refuses_new(AT_FDCWD, path))
GUARD(mkdirat, (int at, Path path, mode_t mode), (at, path, mode), refuses_new(at, path))
GUARD(symlink, (Path to, Path path), (to, path), refuses_new(AT_FDCWD, path))
GUARD(symlinkat, (Path to, int at, Path path), (to, at, path), refuses_new(at, path))
GUARD(link, (Path to, Path path), (to, path), refuses_new(AT_FDCWD, path))
GUARD(linkat, (int to_at, Path to, int at, Path path, int flags), (to_at, to, at, path, flags), refuses_new(at, path))
GUARD(unlink, (Path path), (path), refuses_old(AT_FDCWD, path, ENTRY))
GUARD(unlinkat, (int at, Path path, int flags), (at, path, flags), refuses_old(at, path, ENTRY))
GUARD(rmdir, (Path path), (path), refuses_old(AT_FDCWD, path, ENTRY))
GUARD(remove, (Path path), (path), refuses_old(AT_FDCWD, path, ENTRY))
GUARD(rename, (Path from, Path to), (from, to), refuses_move(AT_FDCWD, from, AT_FDCWD, to))
GUARD(renameat, (int a, Path from, int b, Path to), (a, from, b, to), refuses_move(a, from, b, to))
#ifdef RENAME_NOREPLACE
GUARD(renameat2, (int a, Path from, int b, Path to, unsigned how), (a, from, b, to, how), refuses_move(a, from, b, to))
#endif
