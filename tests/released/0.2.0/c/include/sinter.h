/* Runs a Sinter plan from C. Link with -lsinter.
 *
 * All text but paths is UTF-8, and ends with a zero byte. The library keeps no pointer that it is given.
 * A session may move between threads, but only one may use it at a time.
 */
#ifndef SINTER_H
#define SINTER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A loaded plan with one sequence, whose KV cache lasts from one call to the next. */
typedef struct sinter_session sinter_session;

/* All zeros asks for the defaults. */
typedef struct sinter_options {
    uint32_t threads; /* 0: what affinity and the CPU quota allow */
    uint32_t context; /* 0: the plan's */
    const char *gguf; /* the model, for a plan with external weights; NULL: its name, beside the plan */
    const char *trust; /* a PEM file of public keys, one of which must have signed the plan; NULL: any plan */
    uint64_t reserved[8]; /* zero; later releases give it meanings */
} sinter_options;

/* Start from sinter_default_settings(). */
typedef struct sinter_settings {
    int64_t seed;       /* negative: a fresh one */
    int32_t max_tokens; /* negative: until an end token or a full context */
    uint32_t top_k;     /* 0 is off */
    float temperature;  /* 0 always picks the likeliest token */
    float top_p;        /* 1 is off */
    float min_p;        /* 0 is off */
    float repeat_penalty; /* 1 is off */
    uint64_t reserved[8]; /* zero; later releases give it meanings */
} sinter_settings;

typedef struct sinter_message {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
} sinter_message;

typedef enum sinter_ending {
    SINTER_FAILED = -1, /* see sinter_last_error(); the session stays usable */
    SINTER_STOPPED = 0, /* the model ended its answer */
    SINTER_MAX_TOKENS = 1,
    SINTER_CONTEXT_FULL = 2,
    SINTER_INTERRUPTED = 3 /* the callback returned nonzero */
} sinter_ending;

/* Called after every step with the new text: whole characters, or none. `length` leaves out the final zero.
 * The text is valid during the call. Return nonzero to end the answer. It must not use the session, throw
 * or jump out. */
typedef int (*sinter_text_callback)(const char *text, size_t length, void *user);

/* A plan holds machine code: open only plans that you would trust as programs.
 * `options` may be NULL. Returns NULL on failure. */
sinter_session *sinter_open(const char *plan, const sinter_options *options);

/* NULL is allowed. */
void sinter_close(sinter_session *session);

sinter_settings sinter_default_settings(void);

/* Continues a raw prompt, in which control tokens are parsed. `settings` may be NULL. */
sinter_ending sinter_complete(sinter_session *session, const char *prompt, const sinter_settings *settings,
                              sinter_text_callback on_text, void *user);

/* Writes the assistant's next turn. Pass the whole conversation each time: what is still in the KV cache is
 * not computed again. Control tokens in messages stay text. `settings` may be NULL. */
sinter_ending sinter_chat(sinter_session *session, const sinter_message *messages, size_t count,
                          const sinter_settings *settings, sinter_text_callback on_text, void *user);

/* A loaded plan that embeds or reranks texts. As with a session, only one thread may use it at a time. */
typedef struct sinter_embedder sinter_embedder;

enum {
    SINTER_TRUNCATE = 1,    /* a text that is longer than the context loses its end, and is not refused */
    SINTER_UNNORMALIZED = 2 /* a vector keeps the length that the model gave it */
};

/* As sinter_open(). */
sinter_embedder *sinter_embedder_open(const char *plan, const sinter_options *options);

/* NULL is allowed. */
void sinter_embedder_close(sinter_embedder *embedder);

/* The length of a whole vector: 1 for a reranker, and 0 for NULL. */
size_t sinter_embedder_dimensions(const sinter_embedder *embedder);

/* Writes `count` vectors of `dimensions` floats, one after another. Fewer dimensions than the model's keep the
 * first. Returns 0, or SINTER_FAILED with nothing written. */
int sinter_embed(sinter_embedder *embedder, const char *const *texts, size_t count, uint32_t flags,
                 size_t dimensions, float *vectors);

/* Writes a score for each of `count` documents, in their order. A higher one answers the query better. Returns
 * as sinter_embed() does. */
int sinter_rerank(sinter_embedder *embedder, const char *query, const char *const *documents, size_t count,
                  uint32_t flags, float *scores);

/* The message of this thread's latest failure, valid until its next one. Never NULL. */
const char *sinter_last_error(void);

/* Such as "0.1.0". */
const char *sinter_version(void);

#ifdef __cplusplus
}
#endif

#endif
