/* The types and numbers that this release added to sinter.h. It must compile with every later header. */
#include <sinter.h>

#define SAME(a, b) _Static_assert((a) == (b), #a)
#define HAS_TYPE(value, ...) _Static_assert(__builtin_types_compatible_p(__typeof__(value), __VA_ARGS__), #value)

SAME(SINTER_TRUNCATE, 1);
SAME(SINTER_UNNORMALIZED, 2);

HAS_TYPE(sinter_embedder_open, sinter_embedder *(const char *, const sinter_options *));
HAS_TYPE(sinter_embedder_close, void(sinter_embedder *));
HAS_TYPE(sinter_embedder_dimensions, size_t(const sinter_embedder *));
HAS_TYPE(sinter_embed, int(sinter_embedder *, const char *const *, size_t, uint32_t, size_t, float *));
HAS_TYPE(sinter_rerank, int(sinter_embedder *, const char *, const char *const *, size_t, uint32_t, float *));
