/* Stands in for a phone's ENN runtime library, with its documented C interface.
 *
 * It opens the models of fake_litecore.c, and runs ELTSUM, SUB and ELTMUL on float32, and GATHER
 * on a vector. Misuse returns status 3. Tests read `calls`, and may set `failing` and `slack`.
 * Like a Galaxy S26's, it links to libbinder_ndk.so and cannot start without a binder thread pool.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { void *va; uint32_t size, offset; } EnnBuffer;
typedef struct { uint32_t inputs, outputs; } Counts;
typedef struct { char type[32]; int left, right, result; } Op;
typedef struct {
    const char *memory;
    struct { void *data; int count, width; } tensors[64];
    Op ops[64];
    int tensor_count, op_count, boundary[64], boundary_count;
    Counts counts;
    EnnBuffer buffers[64], *pointers[64];
} Model;

char calls[4096];  /* The names of the functions called so far. */
char failing[64];  /* This function returns "busy". */
int slack;         /* Added to the size that is reported for each buffer. */

extern bool thread_pool_started;
static bool initialized;
static int open_models, allocations;

#define ENTER(valid)                                         \
    do {                                                     \
        if (strlen(calls) < 4000) strcat(strcat(calls, __func__), " "); \
        if (!strcmp(failing, __func__)) return 16;           \
        if (!(valid)) return strcat(calls, "MISUSE "), 3;    \
    } while (0)

static int number(char **text) { return strtol(*text, text, 10); }

static void read_line(Model *m, char *line) {
    char word[32];
    int width, id, used = 0;
    if (sscanf(line, "tensor %*[A-Z]%d %*s%n", &width, &used) == 1) {
        int count = 1;
        line += used;
        for (int rank = number(&line); rank--;) count *= number(&line);
        m->tensors[m->tensor_count].data = calloc(count, width / 8);
        m->tensors[m->tensor_count].count = count;
        m->tensors[m->tensor_count++].width = width / 8;
    } else if (sscanf(line, "data %d %n", &id, &used) == 1) {
        uint8_t *byte = m->tensors[id].data;
        for (line += used; *line; line += 2) sscanf(line, "%2hhx", byte++);
    } else if (!strncmp(line, "op ", 3)) {
        Op *op = &m->ops[m->op_count++];
        sscanf(line, "op %31s 2 %d %d 1 %d", op->type, &op->left, &op->right, &op->result);
    } else if (sscanf(line, "%31s%n", word, &used) == 1 && strstr(word, "puts")) {
        line += used;
        int count = number(&line);
        *(word[0] == 'i' ? &m->counts.inputs : &m->counts.outputs) = count;
        while (count--) m->boundary[m->boundary_count++] = number(&line);
    }
}

int32_t EnnInitialize(void) {
    ENTER(!initialized);
    if (!thread_pool_started) return 1;
    initialized = true;
    return 0;
}

int32_t EnnGetMetaInfo(int32_t id, uint64_t model, char text[256]) {
    ENTER(initialized && id == 110);
    strcpy(text, "ENN_VERSION_2.4.20");
    return 0;
}

int32_t EnnOpenModelFromMemory(const char *memory, uint32_t size, uint64_t *model) {
    ENTER(initialized && size > 4 && !memcmp(memory + size - 4, "\0NNC", 4));
    Model *m = calloc(1, sizeof(Model));
    m->memory = memory;
    for (char *line = strtok(strdup(memory), "\n"); line; line = strtok(NULL, "\n")) read_line(m, line);
    *model = (uintptr_t)m;
    open_models++;
    return 0;
}

int32_t EnnAllocateAllBuffersWithSessionId(uint64_t model, EnnBuffer ***buffers, Counts *counts,
                                           int session, bool commit) {
    ENTER(open_models && session == 0 && commit);
    Model *m = (Model *)(uintptr_t)model;
    for (int i = 0; i < m->boundary_count; i++) {
        int t = m->boundary[i], bytes = m->tensors[t].count * m->tensors[t].width;
        m->buffers[i] = (EnnBuffer){m->tensors[t].data, bytes + slack, 0};
        m->pointers[i] = &m->buffers[i];
    }
    *buffers = m->pointers;
    *counts = m->counts;
    allocations++;
    return 0;
}

int32_t EnnExecuteModel(uint64_t model) {
    Model *m = (Model *)(uintptr_t)model;
    ENTER(allocations && !strncmp(m->memory, "chipset", 7));
    for (Op *op = m->ops; op < m->ops + m->op_count; op++) {
        float *left = m->tensors[op->left].data, *right = m->tensors[op->right].data;
        float *result = m->tensors[op->result].data;
        for (int i = 0; i < m->tensors[op->result].count; i++) {
            float a = left[i % m->tensors[op->left].count], b = right[i % m->tensors[op->right].count];
            if (!strcmp(op->type, "ELTSUM")) result[i] = a + b;
            else if (!strcmp(op->type, "SUB")) result[i] = a - b;
            else if (!strcmp(op->type, "ELTMUL")) result[i] = a * b;
            else if (!strcmp(op->type, "GATHER")) result[i] = left[((int32_t *)right)[i]];
            else return 255;
        }
    }
    return 0;
}

int32_t EnnReleaseBuffers(EnnBuffer **buffers, int32_t count) {
    ENTER(allocations && count > 0 && buffers[count - 1] && !buffers[count]);
    allocations--;
    return 0;
}

int32_t EnnCloseModel(uint64_t model) {
    ENTER(model && open_models > allocations);
    open_models--;
    return 0;
}

int32_t EnnDeinitialize(void) {
    ENTER(initialized && !open_models);
    initialized = false;
    return 0;
}
