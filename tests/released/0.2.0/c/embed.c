/* Prints how close each text is to the first.
 *
 *     cc embed.c -lsinter -o embed && ./embed minilm.plan "a cat" "a kitten" "a tax form"
 */
#include <sinter.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    if (count < 3) {
        fprintf(stderr, "usage: embed PLAN TEXT...\n");
        return 2;
    }
    const char *const *texts = (const char *const *)arguments + 2;
    size_t text_count = (size_t)count - 2;

    sinter_embedder *embedder = sinter_embedder_open(arguments[1], NULL);
    size_t dimensions = sinter_embedder_dimensions(embedder);
    float *vectors = malloc(text_count * dimensions * sizeof(float));
    int failed = !embedder || sinter_embed(embedder, texts, text_count, SINTER_TRUNCATE, dimensions, vectors);
    if (failed) {
        fprintf(stderr, "%s\n", sinter_last_error());
    }
    for (size_t text = 0; !failed && text < text_count; text++) {
        float cosine = 0;
        for (size_t i = 0; i < dimensions; i++) {
            cosine += vectors[i] * vectors[text * dimensions + i];
        }
        printf("%.4f %s\n", cosine, texts[text]);
    }
    free(vectors);
    sinter_embedder_close(embedder);
    return failed;
}
