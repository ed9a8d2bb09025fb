// The counts behind the document cache: a model of a document's recent words, pairs and triples.
// `lm/scoring/document_cache.py` mixes it in, and docs/mathematics.md defines it.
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
// slowly. The columns of a row are:
// - 0 to 3: the token's probability under each component;
// - 4 to 7: the faded count of each component's context;
// - 8: a running mean of the fraction of a token's probability that the cache's words explain;
// - 9: a running mean of whether a token ends a triple that the cache already has.
vector<float> compute_cache_statistics(In<i32> ids, In<float> model_probs, In<i64> segments);

}  // namespace NCE_ISA
