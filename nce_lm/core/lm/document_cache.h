// The counts behind the document cache: a model of a document's recent words, pairs and triples.
// `lm/scoring/document_cache.py` mixes it in, and "The memory" in docs/mathematics.md defines it.
#pragma once

#include "common.h"

namespace NCE_ISA {

constexpr i64 CACHE_WINDOW = 3072;  // the latest tokens, which are all that it remembers
// The most tokens in one segment. The counts' scale grows with every token, and must stay finite.
constexpr i64 MAX_CACHE_SEGMENT = 1 << 15;

// Returns [tokens, 10]: what the cache knew just before each token of some segments of `ids`.
//
// `segments` is [segments, 3]. Each row has the index from which the cache starts to read, that of
// the first token to report, and the end. `model_probs` has the model's probability of each token.
//
// The cache has four components: words that fade quickly, and words, pairs and triples that fade
// slowly. A row has the token's probability under each, then the faded count of each one's context,
// then how much the cache's words have lately helped, and then how many recent triples were
// repeats.
vector<float> compute_cache_statistics(In<i32> ids, In<float> model_probs, In<i64> segments);

}  // namespace NCE_ISA
