/* Stands in for both libraries of Samsung's host SDK, with their documented C interface.
 *
 * It aborts on any misuse. Its "serialized graph" is a text of all that it was told, and its
 * "model" is that text after a line with the chipset. Constants and parameters are read only by
 * `serialize`, so memory that was freed too early shows. With -DFAULTY the compiler rejects Sin,
 * crashes on Cos, hangs on LOG, and does not know the chipset 9965.
 *
 * -DREJECTS='" key key "' has it reject those parameters. With -DLOADS='"library"' it loads that
 * library by name when it compiles a graph that holds the text LOADS_FOR, and fails without it.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct { uint32_t size; void *data; bool is_scalar; int32_t type; } Param;
typedef struct { uint8_t *addr; uint32_t size; } NNCBuffer;
_Static_assert(sizeof(Param) == 24, "ParamWrapper is 24 bytes");

/* Ids have high bits, which a 32-bit binding would lose. */
#define TENSOR (7ull << 40)
#define OP (9ull << 40)
#define MOST 4096

typedef struct { char *line; const void *data; uint64_t bytes; } Record;
typedef struct {
    Record records[MOST];
    int count, tensors, ops, boundaries;
    uint64_t bytes[MOST];
    char *names[MOST];
    bool is_float[MOST];
    bool finished;
    char *text;
    size_t length;
} Graph;
typedef struct { int32_t chipset; NNCBuffer *lent; } Compiler;

static int graphs, compilers;

static FILE *record(Graph *g, const void *data, uint64_t bytes) {
    static size_t length;
    assert(!g->finished && g->count < MOST);
    g->records[g->count] = (Record){NULL, data, bytes};
    return open_memstream(&g->records[g->count++].line, &length);
}

static void claim_name(Graph *g, const char *name) {
    for (int i = 0; i < g->tensors + g->ops; i++) assert(strcmp(g->names[i], name));
    g->names[g->tensors + g->ops] = strdup(name);
}

static void print_ids(Graph *g, FILE *line, const uint64_t *ids, uint32_t n) {
    assert(n > 0);
    fprintf(line, " %u", n);
    for (uint32_t i = 0; i < n; i++) {
        assert(ids[i] - TENSOR < (uint64_t)g->tensors);
        fprintf(line, " %d", (int)(ids[i] - TENSOR));
    }
}

void *create_graph(const char *name) {
    assert(name && graphs++ == 0);
    return calloc(1, sizeof(Graph));
}

int32_t define_tensor(Graph *g, uint64_t *id, const char *name, const int32_t *dims, uint32_t rank,
                      const char *dtype, const char *layout) {
    assert(rank > 0 && !strcmp(layout, rank == 4 ? "NCHW" : "UNDEFINED"));
    claim_name(g, name);
    uint64_t bytes = atoi(strpbrk(dtype, "0123456789")) / 8;
    FILE *line = record(g, NULL, 0);
    fprintf(line, "tensor %s %s %u", dtype, layout, rank);
    for (uint32_t i = 0; i < rank; i++) {
        assert(dims[i] > 0);
        bytes *= dims[i];
        fprintf(line, " %d", dims[i]);
    }
    g->bytes[g->tensors] = bytes;
    g->is_float[g->tensors] = dtype[0] == 'F';
    *id = TENSOR + g->tensors++;
    return fclose(line);
}

int32_t set_data_for_constant_tensor(Graph *g, uint64_t id, const void *data, uint64_t bytes) {
    assert(id - TENSOR < (uint64_t)g->tensors && bytes == g->bytes[id - TENSOR]);
    FILE *line = record(g, data, bytes);
    fprintf(line, "data %d ", (int)(id - TENSOR));
    return fclose(line);
}

int32_t set_quantize_param_for_tensor(Graph *g, uint64_t id, const char *kind, const Param *scales,
                                      const Param *zero_points) {
    assert(id - TENSOR < (uint64_t)g->tensors);
    assert(!strcmp(kind, g->is_float[id - TENSOR] ? "" : "AINT8"));
    assert(scales->type == 13 && zero_points->type == 4 && scales->size == zero_points->size);
    for (int i = 0; i < 2; i++) {
        const Param *p = i ? zero_points : scales;
        assert(!p->is_scalar && p->size > 0);
        FILE *line = record(g, p->data, 4 * p->size);
        fprintf(line, "%s %d %d ", i ? "zero_points" : "scales", (int)(id - TENSOR), p->type);
        fclose(line);
    }
    return 0;
}

int32_t define_op_node(Graph *g, uint64_t *id, const char *name, const char *type,
                       const uint64_t *inputs, uint32_t n, const uint64_t *outputs, uint32_t m) {
    claim_name(g, name);
    FILE *line = record(g, NULL, 0);
    fprintf(line, "op %s", type);
    print_ids(g, line, inputs, n);
    print_ids(g, line, outputs, m);
    *id = OP + g->ops++;
    return fclose(line);
}

int32_t add_op_parameter(Graph *g, uint64_t op, const char *key, const Param *p) {
    static const int widths[] = {[4] = 4, [10] = 1, [11] = 1, [12] = 8, [13] = 4};
    assert(op - OP < (uint64_t)g->ops && p->type > 0 && p->type <= 13 && widths[p->type]);
    assert(p->is_scalar ? p->size == 1 && p->type != 10 : p->size > 0);
    assert((p->type == 12) == !strcmp(key, "upsampling_factor"));
#ifdef REJECTS
    char word[64];
    snprintf(word, sizeof word, " %s ", key);
    if (strstr(REJECTS, word)) return 1;
#endif
    FILE *line = record(g, p->data, (uint64_t)p->size * widths[p->type]);
    fprintf(line, "parameter %d %s %d %d ", (int)(op - OP), key, p->type, p->is_scalar);
    return fclose(line);
}

static int32_t boundary(Graph *g, const char *side, const uint64_t *ids, uint32_t n) {
    FILE *line = record(g, NULL, 0);
    fputs(side, line);
    print_ids(g, line, ids, n);
    g->boundaries++;
    return fclose(line);
}

int32_t set_graph_input_tensors(Graph *g, const uint64_t *ids, uint32_t n) {
    return boundary(g, "inputs", ids, n);
}

int32_t set_graph_output_tensors(Graph *g, const uint64_t *ids, uint32_t n) {
    return boundary(g, "outputs", ids, n);
}

int32_t finish_build_graph(Graph *g) {
    assert(g->boundaries == 2);
    g->finished = true;
    return 0;
}

int32_t serialize(Graph *g, uint8_t **addr, uint64_t *bytes) {
    assert(g->finished);
    FILE *text = open_memstream(&g->text, &g->length);
    for (Record *r = g->records; r < g->records + g->count; r++) {
        fputs(r->line, text);
        for (uint64_t i = 0; i < r->bytes; i++) fprintf(text, "%02x", ((uint8_t *)r->data)[i]);
        fputc('\n', text);
    }
    fclose(text);
    *addr = (uint8_t *)g->text;
    *bytes = g->length;
    return 0;
}

void release_graph(Graph *g) {
    assert(graphs-- == 1);
    if (g->text) memset(g->text, '?', g->length);
}

void *graphgen_create(void) {
    assert(compilers++ == 0);
    return calloc(1, sizeof(Compiler));
}

int32_t graphgen_initialize_context(Compiler *c, int32_t chipset) {
    assert(chipset == 9955 || chipset == 9965);
#ifdef FAULTY
    if (chipset == 9965) return 1;
#endif
    c->chipset = chipset;
    return 0;
}

int32_t graphgen_generate(Compiler *c, const uint8_t *graph, uint32_t bytes, NNCBuffer **out) {
    assert(c->chipset && !c->lent && graph[bytes - 1] == '\n');
    char *model;
    /* A real model is binary, so this one ends with a zero and more. */
    int size = asprintf(&model, "chipset %d\n%.*s%cNNC", c->chipset, (int)bytes, graph, 0);
#ifdef LOADS
    if (strstr(model, LOADS_FOR) && !dlopen(LOADS, RTLD_NOW)) return 1;
#endif
#ifdef FAULTY
    if (strstr(model, "op Sin ")) return 3;
    if (strstr(model, "op Cos ")) abort();
    if (strstr(model, "op LOG ")) pause();
#endif
    *out = c->lent = malloc(sizeof(NNCBuffer));
    *c->lent = (NNCBuffer){(uint8_t *)model, size};
    return 0;
}

int32_t graphgen_release_buffer(Compiler *c, NNCBuffer *buffer) {
    assert(buffer && buffer == c->lent);
    memset(buffer->addr, '?', buffer->size);
    c->lent = NULL;
    return 0;
}

void graphgen_release(Compiler *c) { assert(!c->lent && compilers-- == 1); }
