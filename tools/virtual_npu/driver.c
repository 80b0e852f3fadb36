/* The CANN functions that have behaviour. Device memory is host memory, kernels compute nothing,
   and launches, copies and waits go to the trace.
   launch.py generates every other function; it skips those whose definition starts a line here. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { BAD_DEVICE = 107001, NO_CONTEXT = 107002, CAPTURED = 107027, NO_MEMORY = 207001, REFUSED = 500000 };

/* Shared with driver.py, which describes the fields. */
typedef struct { int inside, worked, capturing, updating, stalled; } Flags;
static __thread Flags own;
void *virtual_thread(void) { return &own; }

/* torch_npu's task queue launches on a thread of its own, for the thread that last called virtual_issue. */
static Flags *_Atomic issuer;
void virtual_issue(void) { issuer = &own; }
static Flags *flags(void) {
  static __thread char name[16];
  if (!*name) prctl(PR_GET_NAME, name);
  return issuer && !strcmp(name, "acl_thread") ? issuer : &own;
}
#define thread (*flags())

static __thread const char *message = "";
static int fail(int code, const char *why) { message = why; return code; }
const char *aclGetRecentErrMsg(void) { const char *last = message; message = ""; return last; }

static int handle(void **p) {
  static _Atomic uintptr_t last = 0x1000;
  *p = (void *)(last += 64);
  return 0;
}

/* Trace. One write a line, so that lines of several processes never mix. */
static int trace = -1;
__attribute__((constructor)) static void open_trace(void) {
  const char *path = getenv("VIRTUAL_NPU_TRACE");
  if (!path || !*path) return;
  trace = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (trace < 0) perror(path), exit(1);
}
int virtual_note(const char *kind, const char *name) {
  if (trace < 0) return 0;
  char line[256];
  const char *phase = thread.updating ? "update:" : thread.capturing ? "capture:" : "";
  int n = snprintf(line, sizeof line, "%s %s%.200s\n", kind, phase, name);
  return write(trace, line, n) == n ? 0 : fail(REFUSED, "virtual-npu: cannot write the trace");
}

/* Kernels */
static int launch(const char *name) {
  if (!thread.inside) return fail(REFUSED, "virtual-npu: this kernel bypassed the dispatcher, so it has no values");
  thread.worked = 1;
  return virtual_note("launch", name);
}
#define KERNEL(name) int name##GetWorkspaceSize() { return 0; } int name() { return launch(#name); }
int aclopCompileAndExecute(const char *op) {
  if (thread.capturing) return fail(CAPTURED, "virtual-npu: a graph cannot hold a legacy (aclop) operator");
  char name[200];
  snprintf(name, sizeof name, "aclop:%s", op);
  return launch(name);
}
int aclopCompileAndExecuteV2(const char *op) { return aclopCompileAndExecute(op); }

/* Devices */
static __thread int device = -1;
int aclrtGetDeviceCount(uint32_t *n) {
  const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
  *n = atoi(getenv("VIRTUAL_NPU_DEVICES"));
  if (!visible) return 0;
  uint32_t listed = *visible != 0;
  for (; *visible; visible++) listed += *visible == ',';
  if (listed < *n) *n = listed;
  return 0;
}
int aclrtSetDevice(int d) {
  uint32_t n;
  aclrtGetDeviceCount(&n);
  if (d < 0 || d >= n) return fail(BAD_DEVICE, "virtual-npu: no such device; see --devices");
  device = d;
  return 0;
}
int aclrtGetDevice(int *d) { return device < 0 ? NO_CONTEXT : (*d = device, 0); }
int aclrtGetCurrentContext(void **c) { *c = (void *)(uintptr_t)(device + 1); return 0; }
int aclrtSetCurrentContext(void *c) { device = (uintptr_t)c - 1; return 0; }
const char *aclrtGetSocName(void) { return getenv("VIRTUAL_NPU_SOC"); }
int aclGetDeviceCapability(uint32_t d, int what, int64_t *v) { *v = what == 0 ? 24 : what == 1 ? 48 : 192 << 20; return 0; }
enum { TOTAL_MEMORY = 301 };
static size_t capacity(void);
int aclrtGetDeviceInfo(uint32_t d, int what, int64_t *v) { *v = what == TOTAL_MEMORY ? capacity() : 0; return 0; }
int aclsysGetVersionStr(char *package, char *v) { strcpy(v, CANN_VERSION); return 0; }
int aclsysGetCANNVersion(int package, char *v) { strcpy(v, CANN_VERSION); return 0; }
size_t aclGetCompileoptSize(int option) { return 8; }
int aclGetCompileopt(int option, char *v, size_t n) { strcpy(v, "disable"); return 0; }

/* Device memory. A block is charged to a device, then mapped at an address. */
enum { PAGE = 4096, TILE = 16 << 20 };
typedef struct { size_t size; int device; } Block;
static _Atomic size_t used[16];
static size_t capacity(void) { return strtoull(getenv("VIRTUAL_NPU_BYTES"), 0, 10); }
static int current(void) { return device < 0 ? 0 : device; }
int aclrtGetMemInfo(int kind, size_t *left, size_t *total) { *left = (*total = capacity()) - used[current()]; return 0; }
int aclrtMallocPhysical(Block **block, size_t n) {
  if ((used[current()] += n) > capacity()) return used[current()] -= n, NO_MEMORY;
  *(*block = malloc(sizeof(Block))) = (Block){n, current()};
  return 0;
}
int aclrtFreePhysical(Block *block) { used[block->device] -= block->size; free(block); return 0; }
int aclrtReserveMemAddress(char **p, size_t n) {
  *p = mmap(0, n, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *p == MAP_FAILED ? NO_MEMORY : 0;
}
/* Fresh memory is a copy-on-write image of one tile of 0xFF bytes, so it costs nothing until written. */
static int poison;
static void make_poison(void) {
  char page[PAGE];
  memset(page, 0xFF, PAGE);
  poison = memfd_create("poison", MFD_CLOEXEC);
  for (int i = 0; i < TILE / PAGE; i++)
    if (write(poison, page, PAGE) != PAGE) perror("virtual-npu: memfd"), exit(1);
}
int aclrtMapMem(char *p, size_t n) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_poison);
  for (size_t at = 0; at < n; at += TILE) {
    size_t part = n - at < TILE ? n - at : TILE;
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    if (mmap(p + at, part, PROT_READ | PROT_WRITE, flags, poison, 0) == MAP_FAILED) return NO_MEMORY;
  }
  return 0;
}
/* The page before an allocation points to its block. */
int aclrtMalloc(char **p, size_t n) {
  Block *block;
  char *start;
  if (aclrtMallocPhysical(&block, n)) return NO_MEMORY;
  if (aclrtReserveMemAddress(&start, PAGE + n) || aclrtMapMem(start, PAGE + n)) return aclrtFreePhysical(block), NO_MEMORY;
  *(Block **)start = block;
  *p = start + PAGE;
  return 0;
}
int aclrtMallocAlign32(char **p, size_t n) { return aclrtMalloc(p, n); }
int aclrtFree(char *p) {
  Block *block = *(Block **)(p - PAGE);
  munmap(p - PAGE, PAGE + block->size);
  return aclrtFreePhysical(block);
}
int aclrtMallocHost(void **p, size_t n) { return posix_memalign(p, PAGE, n) ? NO_MEMORY : 0; }
int aclrtMallocHostWithCfg(void **p, size_t n) { return aclrtMallocHost(p, n); }
int aclrtFreeHost(void *p) { free(p); return 0; }

/* Copies. An operator's values come from operators.py, so its wrapper may read the device but not write it. */
enum { TO_DEVICE = 1, TO_HOST = 2 };
static int note_copy(const char *direction, size_t n) {
  if (!thread.inside && (thread.capturing || thread.stalled))
    return fail(REFUSED, "virtual-npu: this copy bypassed the dispatcher, so it cannot be deferred");
  char name[40];
  snprintf(name, sizeof name, "%s %zu", direction, n);
  thread.worked = 1;
  return virtual_note("copy", name);
}
int aclrtMemcpyAsync(void *to, size_t max, void *from, size_t n, int kind) {
  int error = note_copy(kind == TO_DEVICE ? "h2d" : kind == TO_HOST ? "d2h" : "d2d", n);
  if (!error && (!thread.inside || (kind == TO_HOST && !thread.capturing))) memmove(to, from, n);
  return error;
}
int aclrtMemcpyAsyncWithCondition(void *to, size_t max, void *from, size_t n, int kind) { return aclrtMemcpyAsync(to, max, from, n, kind); }
int aclrtMemcpy(void *to, size_t max, void *from, size_t n, int kind) {
  if (thread.capturing) return fail(CAPTURED, "virtual-npu: a blocking copy during a graph capture");
  return aclrtMemcpyAsync(to, max, from, n, kind);
}
int aclrtMemset(void *p, size_t max, int value, size_t n) {
  if (thread.inside) return note_copy("memset", n);
  memset(p, value, n); /* torch_npu's own bookkeeping, such as an external event's flag */
  return 0;
}
int aclrtMemsetAsync(void *p, size_t max, int value, size_t n) { return aclrtMemset(p, max, value, n); }

/* Streams and events. Work is done when it is issued, so a wait returns at once. */
static int wait_for(const char *what) {
  if (thread.capturing) return fail(CAPTURED, "virtual-npu: the host waited for the device during a graph capture");
  if (thread.stalled) return fail(REFUSED, "virtual-npu: this wait would hang, since a replay still awaits its task update");
  return virtual_note("wait", what);
}
int aclrtSynchronizeStream(void) { return wait_for("stream"); }
int aclrtSynchronizeStreamWithTimeout(void) { return wait_for("stream"); }
int aclrtSynchronizeDevice(void) { return wait_for("device"); }
int aclrtSynchronizeDeviceWithTimeout(void) { return wait_for("device"); }
int aclrtSynchronizeEvent(void) { return wait_for("event"); }
int aclrtCreateStream(void **s) { return handle(s); }
int aclrtCreateStreamWithConfig(void **s) { return handle(s); }
int aclrtCreateEventWithFlag(void **e) { return handle(e); }
int aclrtCreateEventExWithFlag(void **e) { return handle(e); }
int aclrtQueryEventStatus(void *e, int *status) { *status = 1; return 0; }
int aclrtStreamQuery(void *s, int *status) { *status = 0; return 0; }

/* Graphs. A capture covers every stream of its thread. graphs.py keeps the tasks. */
static __thread void *model;
int aclmdlRICaptureBegin(void) { thread.capturing = 1; return handle(&model); }
int aclmdlRICaptureGetInfo(void *s, int *status, void **m) { *status = thread.capturing; if (m) *m = model; return 0; }
int aclmdlRICaptureEnd(void *s, void **m) { thread.capturing = 0; *m = model; return 0; }
int aclmdlRICaptureTaskGrpEnd(void *s, void **group) { return handle(group); }
int aclmdlRICaptureTaskUpdateBegin(void) { thread.updating = 1; return 0; }
int aclmdlRICaptureTaskUpdateEnd(void) { thread.updating = 0; return 0; }
int aclmdlRIExecuteAsync(void) { return virtual_note("replay", "graph"); }

/* HCCL. A communicator is made as on hardware: its ranks must all arrive in time. Its collectives move nothing. */
enum { HCCL_BAD_PARAMETER = 1, HCCL_TIMEOUT = 9, ROOT_INFO_BYTES = 4108 };
int HcclGetRootInfo(char *path) {
  snprintf(path, ROOT_INFO_BYTES, "%s/virtual-hccl-XXXXXX", getenv("TMPDIR") ?: "/tmp");
  return close(mkstemp(path)) ? fail(HCCL_BAD_PARAMETER, "virtual-npu: cannot make a file for HCCL's ranks") : 0;
}
int HcclCommInitRootInfo(uint32_t ranks, const char *path, uint32_t rank, void **communicator) {
  int seconds = atoi(getenv("HCCL_CONNECT_TIMEOUT") ?: "120");
  if (seconds < 120 || seconds > 7200) return fail(HCCL_BAD_PARAMETER, "HCCL_CONNECT_TIMEOUT must be 120 to 7200");
  const char *hurried = getenv("VIRTUAL_NPU_HCCL_SECONDS");
  time_t deadline = time(0) + (hurried ? atoi(hurried) : seconds + 20);
  /* Each rank adds a byte to the root's file. A rank that gives up deletes it, as does one that finds all there. */
  int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
  struct stat arrived = {0};
  if (file >= 0 && write(file, "", 1) == 1)
    while (!fstat(file, &arrived) && arrived.st_size < ranks && time(0) <= deadline) usleep(2000);
  unlink(path), close(file);
  if (arrived.st_size < ranks) return fail(HCCL_TIMEOUT, "virtual-npu: a rank did not come within HCCL's connect timeout");
  return handle(communicator);
}
typedef struct { char reserved[24]; uint32_t buffer_mib; } HcclCommConfig;
int HcclCommInitRootInfoConfig(uint32_t ranks, const char *path, uint32_t rank, HcclCommConfig *config, void **communicator) {
  char size[40];
  snprintf(size, sizeof size, "%ux%uMiB", ranks, config->buffer_mib);
  return HcclCommInitRootInfo(ranks, path, rank, communicator) ?: virtual_note("communicator", size);
}
int HcclGetCommAsyncError(void *communicator, int *error) { *error = 0; return 0; }
int HcclGetCommName(void *communicator, char *name) { sprintf(name, "%p", communicator); return 0; }

/* To report success for these would lose their work silently. */
#define UNMODELLED { return fail(REFUSED, "virtual-npu: this driver call is not modelled"); }
int aclrtMemcpyBatch(void) UNMODELLED
int aclrtMemcpyBatchAsync(void) UNMODELLED
int aclrtLaunchCallback(void) UNMODELLED
int aclrtLaunchHostFunc(void) UNMODELLED
int aclrtLaunchKernelWithHostArgs(void) UNMODELLED

/* Operator arguments. Only a tensor's shape and type are kept. */
typedef struct { uint64_t rank; int64_t dims[16]; int dtype; } Shape;
void *aclCreateTensor(const int64_t *dims, uint64_t rank, int dtype) {
  Shape *t = malloc(sizeof *t);
  t->dtype = dtype;
  memcpy(t->dims, dims, 8 * (t->rank = rank));
  return t;
}
int aclDestroyTensor(void *t) { free(t); return 0; }
/* A list owns its tensors. */
void *aclCreateTensorList(Shape **tensors, uint64_t n) {
  while (n) free(tensors[--n]);
  return 0;
}
int aclGetViewShape(Shape *t, int64_t **dims, uint64_t *rank) {
  *dims = memcpy(malloc(sizeof t->dims), t->dims, sizeof t->dims);
  *rank = t->rank;
  return 0;
}
/* The storage shape after a format cast. */
enum { NZ = 29, INT8 = 2 };
int aclnnNpuFormatCastCalculateSizeAndFormat(Shape *t, int format, int extra, int64_t **dims, uint64_t *rank, int *actual) {
  aclGetViewShape(t, dims, rank);
  if ((*actual = format) != NZ) return 0;
  if (t->rank < 2) return fail(REFUSED, "virtual-npu: the NZ format needs two dimensions");
  int64_t *d = *dims + t->rank - 2, rows = d[0], columns = d[1], tile = t->dtype == INT8 ? 32 : 16;
  d[0] = (columns + tile - 1) / tile, d[1] = (rows + 15) / 16, d[2] = 16, d[3] = tile;
  *rank += 2;
  return 0;
}
