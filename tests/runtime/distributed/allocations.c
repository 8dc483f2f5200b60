/* Preloaded, counts the bytes that PyTorch holds on the CPU, whichever thread allocates or frees.
   PyTorch asks posix_memalign for 64-byte alignment. Its profiler sees only the calling thread. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

void *__libc_memalign(size_t, size_t);
void *__libc_malloc(size_t);
void __libc_free(void *);

typedef struct Block {
    void *address;
    size_t size;
    struct Block *next;
} Block;

enum { BUCKETS = 1 << 16, ALIGNMENT = 64 };
static Block *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static size_t held, peak;

static Block **bucket_of(void *address) { return &buckets[(uintptr_t)address / ALIGNMENT % BUCKETS]; }

/* Other libraries take such blocks too, for their books on a thread that first calls them. */
static int is_pytorchs(void *caller) {
    static void *_Atomic known, *_Atomic others[251]; /* dladdr is slow. */
    Dl_info place;
    if (caller == known || caller == others[(uintptr_t)caller % 251]) return caller == known;
    if (dladdr(caller, &place) && strstr(place.dli_fname, "libc10."))
        known = caller;
    else
        others[(uintptr_t)caller % 251] = caller;
    return caller == known;
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    void *address = __libc_memalign(alignment, size);
    if (!address) return ENOMEM;
    *result = address;
    if (alignment != ALIGNMENT || !is_pytorchs(__builtin_return_address(0))) return 0;
    Block *block = __libc_malloc(sizeof(Block));
    pthread_mutex_lock(&lock);
    *block = (Block){address, size, *bucket_of(address)};
    *bucket_of(address) = block;
    held += size;
    if (held > peak) peak = held;
    pthread_mutex_unlock(&lock);
    return 0;
}

void free(void *address) {
    if (address && (uintptr_t)address % ALIGNMENT == 0) {
        pthread_mutex_lock(&lock);
        Block **link = bucket_of(address);
        while (*link && (*link)->address != address) link = &(*link)->next;
        Block *block = *link;
        if (block) {
            *link = block->next;
            held -= block->size;
        }
        pthread_mutex_unlock(&lock);
        __libc_free(block);
    }
    __libc_free(address);
}

size_t held_bytes(void) { return held; }

/* The peak since the last call. */
size_t take_peak_bytes(void) {
    pthread_mutex_lock(&lock);
    size_t found = peak;
    peak = held;
    pthread_mutex_unlock(&lock);
    return found;
}
