/* The promises of sinter.h for a reranker, whose plan is the argument. */
#include <assert.h>
#include <sinter.h>
#include <string.h>

int main(int count, char **arguments) {
    assert(count == 2);
    assert(!sinter_open(arguments[1], NULL) && strstr(sinter_last_error(), "ranks documents"));
    sinter_embedder *ranker = sinter_embedder_open(arguments[1], NULL);
    assert(sinter_embedder_dimensions(ranker) == 1 && sinter_embedder_dimensions(NULL) == 0);

    const char *documents[] = {"one", "two", "one", NULL};
    float scores[4] = {0, 0, 0, 7};
    assert(sinter_rerank(ranker, "q", documents, 4, 0, scores) == SINTER_FAILED && scores[0] == 0);
    assert(strstr(sinter_last_error(), "index 3 is NULL"));
    assert(sinter_rerank(ranker, "q", documents, 0, 0, scores) == SINTER_FAILED);
    assert(sinter_rerank(ranker, "q", documents, 3, 64, scores) == SINTER_FAILED);
    assert(sinter_rerank(ranker, "q", documents, 3, 0, NULL) == SINTER_FAILED);
    assert(sinter_embed(ranker, documents, 3, 0, 1, scores) == SINTER_FAILED);

    assert(sinter_rerank(ranker, "q", documents, 3, 0, scores) == 0);
    assert(scores[0] == scores[2] && scores[0] != scores[1] && scores[3] == 7);
    sinter_embedder_close(ranker);
    sinter_embedder_close(NULL);
    return 0;
}
