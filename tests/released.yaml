# What programs may rely on. A release adds to this file. A name leaves it only if the changelog
# gives its upgrade step.
commands:
  nce-lm: --version --install-completion --show-completion
  nce-lm train: --plain
    --valid --test --out --overwrite --resume --init-from --epochs --time --arch --dim
    --add-words --no-memory --reverse --ngrams --objective --noise --noise-samples -k --context --tokenizer --lowercase --min-count
    --max-vocab --vocab --unk --config --set --seed --encoding --errors --field --no-oov-penalty
    --device --precision --threads --tensorboard --json --quiet -q
  nce-lm eval: --plain
    --model -m --no-memory --context --encoding --errors --field --no-oov-penalty --device
    --precision --threads --json --quiet -q
  nce-lm export: --plain --label --score
    --model -m --out --max-size --valid --encoding --errors --field --device --threads
    --keep-rare --overwrite --format --order --json --quiet -q
  nce-lm interpolate: --plain
    --out --overwrite --valid --weights --encoding --errors --field --no-oov-penalty --device
    --threads --json --quiet -q
  nce-lm score: --plain --label
    --model -m --format --name --against --leave-out --log-z --encoding --errors --field
    --context --no-memory --out --overwrite --by --no-bos --no-eos --no-oov-penalty --device --precision --threads --quiet -q
  nce-lm filter: --plain --label --where --name
    --model -m --keep --against
    --context --no-memory --by --lines --max --min --preview --out --overwrite --buckets
    --rejected --leave-out --no-leave-out --log-z --encoding --errors --field --no-oov-penalty --device --precision --threads
    --quiet -q
  nce-lm rescore: --context --no-memory
    --format --model -m --name --log-z --encoding --errors --no-oov-penalty --device
    --scores --costs --references --weight --word-bonus --unit --best --json --precision --threads --quiet -q
  nce-lm generate: --model -m --count -n --temperature --top-p --max-tokens --no-unk --seed --device
    --precision --threads --quiet -q
  nce-lm info: --model -m --verify --card --device --threads --json --quiet -q
  nce-lm compare: --all --json --quiet -q
  nce-lm plot: --overwrite --out --x --quiet -q
  nce-lm check: --device --precision --threads --json --quiet -q
  nce-lm classifier: ""
  nce-lm classifier train: --valid --out --overwrite --init-from --config --set --json --label --epochs
    --time --seed --dim --objective --noise-samples -k --encoding --errors --field --plain --threads
    --score --quiet -q
  nce-lm classifier eval: --model -m --json --label --encoding --errors --field --plain --threads
    --score --no-leave-out --quiet -q
  nce-lm classifier predict: --model -m --top --json --encoding --errors --field --plain --threads
    --explain --quiet -q
  nce-lm vectors: ""
  nce-lm vectors train: --plain --teacher --paired-with
    --out --overwrite --resume --init-from --epochs --time --arch --dim --window
    --subsample --subwords --phrases --objective --noise --noise-samples -k --tokenizer --lowercase
    --min-count --max-vocab --vocab --unk --config --set --seed --encoding --errors --field --device
    --threads --tensorboard --json --quiet -q
  nce-lm vectors export: --model -m --format --out --overwrite --words --encoding --errors --quiet -q
  nce-lm vectors eval: --model -m --encoding --errors --json --quiet -q
  nce-lm vectors nearest: --model -m --encoding --errors --count -n --json --quiet -q
  nce-lm vectors embed: --model -m --out --overwrite --json --encoding --errors --field --plain
    --threads --quiet -q
  nce-lm vectors search: --in --model -m --count -n --json --encoding --errors --field --plain
    --threads --quiet -q
defaults:
  input.encoding: "utf-8"
  input.errors: "strict"
  input.field: null
  input.plain: false
  text.normalise: true
  text.tokenizer: "auto"
  text.lowercase: false
  text.phrases: false
  text.unk: "<unk>"
  text.reverse: false
  vocabulary.min_count: 2
  vocabulary.max_size: null
  vocabulary.file: null
  model.arch: "lstm"
  model.context: "line"
  model.dim: null
  model.narrow: false
  model.layers: null
  model.span: null
  model.tied: true
  model.ngrams: null
  model.gate_dim: null
  model.cache: null
  model.dropout: null
  model.input_dropout: null
  model.memory: null
  objective.name: "ranking"
  objective.noise_ratio: null
  objective.gamma: null
  objective.log_z_penalty: 0.0
  noise.name: "unigram"
  noise.samples: null
  noise.power: 1.0
  noise.shared: null
  train.epochs: null
  train.time: null
  train.seed: 0
  train.sequences: null
  train.window: null
  train.learning_rate: null
  train.row_learning_rate: null
  train.weight_decay: null
  train.row_weight_decay: null
  train.activation_penalty: null
  train.prepared_bytes: null
  train.counted_tokens: null
  train.repeats: "thin"
  train.secrets: "replace"
  vectors.arch: "skipgram"
  vectors.objective: "binary"
  vectors.window: 5
  vectors.subsample: null
  vectors.subwords: null
  vectors.weight_decay: null
  vectors.context_weight: null
  vectors.draws: null
  vectors.step_tokens: null
  embeddings.teacher: null
  embeddings.paired_with: null
  classifier.label: null
  classifier.score: null
  classifier.label_prefix: "__label__"
  classifier.pairs: null
  classifier.characters: null
  eval.oov_penalty: true
  runtime.device: "auto"
  runtime.precision: "auto"
  runtime.threads: null
  runtime.checkpoint_every: "5m"
  runtime.tensorboard: false
  runtime.cuda_graphs: false
choices:
  input.errors: strict replace skip
  model.arch: lstm gru transformer log-bilinear
  model.context: line stream
  objective.name: binary ranking negative sampled-softmax softmax
  noise.name: unigram uniform log-uniform bigram batch
  train.repeats: thin keep
  train.secrets: replace keep
  vectors.arch: skipgram cbow
  vectors.objective: binary negative
  runtime.precision: auto fp32 bf16
json:
  train corpus.txt --test t.txt --dim 8 --epochs 0.2 --out lm: format_version run vocabulary_size
    corpus_tokens tokens_trained steps best_step tokens_per_second seconds device precision threads
    ranks config valid.perplexity valid.perplexity_known valid.bits_per_byte valid.tokens valid.oov
    valid.lines valid.log_z_mean valid.log_z_sd test.perplexity test.perplexity_known
    test.bits_per_byte test.tokens test.oov test.lines test.log_z_mean test.log_z_sd
    calibration.tokens calibration.log_z_mean calibration.log_z_sd calibration.shortlist_size
    calibration.shortlist_error_mean calibration.shortlist_error_sd calibration.log_z_constant
    calibration.learnt_error_mean calibration.learnt_error_sd calibration.learnt_line_error_sd
    parameters repeats
  export -m lm --out m.ncelm: path bytes ngrams ngrams_before before.perplexity after.perplexity
  eval -m lm: perplexity perplexity_known bits_per_byte tokens oov lines log_z_mean log_z_sd
  info -m lm: format_version run vocabulary_size corpus_tokens tokens_trained steps best_step
    tokens_per_second seconds device precision threads ranks config valid.perplexity
    valid.perplexity_known valid.bits_per_byte valid.tokens valid.oov valid.lines valid.log_z_mean
    valid.log_z_sd test.perplexity test.perplexity_known test.bits_per_byte test.tokens test.oov
    test.lines test.log_z_mean test.log_z_sd calibration.tokens calibration.log_z_mean
    calibration.log_z_sd calibration.shortlist_size calibration.shortlist_error_mean
    calibration.shortlist_error_sd calibration.log_z_constant parameters kind finished sources
    default_log_z
  info lm: kind finished sources default_log_z memorisation valid.perplexity
  compare lm other: run kind finished exported settings valid.perplexity valid.bits_per_byte test
    seconds tokens_per_second tokens_trained examples_trained records_trained groups config
  score -m lm t.txt: log10_prob perplexity tokens oov
  score -m lm t.jsonl --field text --against other: text nce_lm.log10_prob nce_lm.perplexity
    nce_lm.tokens nce_lm.oov nce_lm.against.log10_prob nce_lm.against.perplexity
    nce_lm.against.tokens nce_lm.against.oov nce_lm.difference
  vectors train corpus.txt --dim 20 --epochs 1 --out vv: format_version run vocabulary_size
    corpus_tokens tokens_trained steps best_step tokens_per_second seconds device precision threads
    ranks config parameters
  info -m vv: format_version run vocabulary_size corpus_tokens tokens_trained steps best_step
    tokens_per_second seconds device precision threads ranks config parameters kind finished sources
  vectors nearest the -m vv: query nearest.word nearest.cosine
  vectors eval an.txt -m vv: set accuracy coverage covered items sections
  vectors eval si.txt -m vv: set spearman coverage covered items
  vectors train pairs.jsonl --field question --paired-with answer --out emb: records records_trained
    valid.precision_at_1 valid.precision_at_1_before
  vectors search the -m vv --in t.txt: query nearest.cosine nearest.file nearest.line nearest.text
  classifier train labelled.txt --out labels: valid.examples valid.precision_at_1 valid.recall_at_1
    valid.macro_f1 valid.calibration_error valid_exported
  classifier eval labelled.txt -m labels --no-leave-out: examples left_out precision_at_1
    recall_at_1 macro_f1 calibration_error confusions unknown_labels
  classifier predict t.txt -m labels --explain: labels probabilities explanation
  classifier train rated.jsonl --field text --score score --out scorer: valid.examples
    valid.spearman valid.mean_absolute_error valid_exported
  classifier eval rated.jsonl --field text --score score -m scorer --no-leave-out: examples left_out
    spearman mean_absolute_error
  classifier predict t.txt -m scorer --explain: score explanation
  score -m lm -m scorer t.jsonl --field text: nce_lm.lm.perplexity nce_lm.scorer.score
files:
  lm/run.json: format_version kind written_by folded corpus corpus_tokens held_out sources init_from
    ranks documents checksums id repeats replaced_secrets fingerprints fixed checksum
  lm/metrics.jsonl: step tokens seconds loss gamma valid_perplexity log_z_mean log_z_sd
signatures:
  train: (corpus=None, *, sentences=None, valid=None, test=None, out=None, overwrite=False,
    resume=False, init_from=None, add_words=False, config=None, settings=None)
  load: (path=None, *, device='auto', precision='auto', threads=None)
  train_vectors: (corpus=None, *, sentences=None, teacher=None, field=None, paired_with=None,
    out=None, overwrite=False, resume=False, init_from=None, config=None, settings=None)
  train_classifier: (corpus=None, *, texts=None, labels=None, scores=None, field=None, label=None,
    score=None, valid=None, out=None, overwrite=False, init_from=None, config=None, settings=None)
  load_classifier: (path=None, *, threads=None)
  Classifier.predict: (texts, top=1)
  Classifier.probabilities: (texts, label)
  Classifier.evaluate: (*files, field=None, label=None, score=None, leave_out=True)
  Classifier.scores: (texts)
  Classifier.explain: (text, label=None, count=5)
  Classifier.export: (out, *, max_size=None, keep_rare=False, overwrite=False)
  load_vectors: (path=None, *, encoding='utf-8', errors='strict')
  decoders.PyctcdecodeLM: (model, alpha=0.5, beta=1.5, unk_score_offset=-10.0, score_boundary=True,
    unigrams=None)
  decoders.FlashlightLM: (model, dictionary)
  decoders.FusionProcessor: (model, tokenizer, weight=0.15)
  Model.next_log_probs: (states)
  Model.complete: (text, count=3)
  kenlm.Model: (path, config=None)
  fasttext.load_model: (path)
  fasttext.tokenize: (text)
  fasttext.train_supervised: (input, *, label='__label__', label_prefix=None, thread=None, seed=0,
    pretrainedVectors='', autotuneValidationFile='', autotuneDuration=None, autotuneModelSize='',
    **tuned_arguments)
  nce_loss: (target_scores, noise_scores, target_log_q, noise_log_q, objective='binary', *,
    counts=None, hits=None, noise_ratio=None, log_z_penalty=0.0)
  NceOutput: (dim, counts, objective='ranking', noise='unigram', samples=None, *, shared=True,
    power=1.0, noise_ratio=None, log_z_penalty=0.0, gamma=None, ignore_index=-100, sparse=False)
  NceOutput.forward: (hidden, targets, reduction='mean')
  NceOutput.log_prob: (hidden, targets)
  NceOutput.log_probs: (hidden)
  Model.score: (text, *, log_z=None, oov_penalty=True, leave_out=False, bos=True, eos=True,
    context='line', memory=True, errors='strict')
  Model.start: (*, bos=True)
  Model.advance: (state, word)
  Model.next_words: (prefix='', count=10)
  Model.export: (out, *, format=None, order=None, max_size=None, valid=None,
    keep_rare=False, overwrite=False)
  Model.judge: (texts, *, by='perplexity', context='line', errors='strict')
  Model.evaluate: (*files, context=None, memory=True, settings=None)
  Model.generate: (prompt='', count=1, *, temperature=1.0, top_p=1.0, max_tokens=200, seed=None,
    no_unk=False)
  Model.info: ()
  Score: (log_prob, tokens, oov)
  Evaluation: (perplexity, perplexity_known, bits_per_byte, tokens, oov, lines, log_z_mean,
    log_z_sd)
names: __version__ NceLmError ConfigError Model.path Model.tokens Score.log10_prob Score.perplexity
  Score.words Score.token_log_probs Vectors.embed Vectors.evaluate Vectors.export Vectors.matrix
  Vectors.nearest Vectors.similarity Vectors.to_gensim Vectors.words kenlm.State kenlm.LanguageModel
  kenlm.Model.score kenlm.Model.perplexity kenlm.Model.full_scores kenlm.Model.BaseScore
  kenlm.Model.BaseFullScore kenlm.Model.BeginSentenceWrite kenlm.Model.NullContextWrite
  Model.vectors Score.bits_per_byte Score.repetition Classifier.labels Classifier.is_scorer
  datatrove.NceLmFilter datatrove.LanguageFilter datatrove.FastTextClassifierFilter
presets: fast ptb quick
formats:
  score --format: log10 perplexity bits-per-byte junk jsonl kenlm surprisal
  score --log-z: exact shortlist learnt mean
  rescore --format: kaldi moses
  rescore --format kaldi --unit: word char
  vectors export --format: text binary glove projector fasttext model2vec sentence-transformers
