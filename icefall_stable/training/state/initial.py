"""The tokenizer and the model with which a run starts."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from icefall_stable.checkpoint.outcome import PublishedStart
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.common.console import printable
from icefall_stable.data.prepared import PreparedData, read_description
from icefall_stable.errors import UserError
from icefall_stable.model.encoder import parse_layer_count
from icefall_stable.model.families import family_named
from icefall_stable.model.size_limits import build_within_limits
from icefall_stable.model.topology import topology_named
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.alphabets import foreign_letters
from icefall_stable.text.labels import Labels
from icefall_stable.text.normalization import split_words, uncased
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.text.vocabulary import size_for_text, train_tokenizer
from icefall_stable.training.config import TrainConfig
from icefall_stable.training.defaults import styles
from icefall_stable.training.state.start import Start, StartingModel
from icefall_stable.training.step.passes import seed_everything

logger = logging.getLogger(__name__)

_TEXTS_PER_CORPUS = 200_000
_TEXTS_TRIED = 2000
_TEXTS_FOR_LETTERS = 20_000
_MOST_UNKNOWN_WORDS = 0.01  # beyond the share that the data's own tokenizer cannot spell
_MOST_UNKNOWN_IN_ANY_CASE = 0.5  # what passes for the data's own may have been made for other texts


def choose_tokenizer(config: TrainConfig, data: PreparedData, start: Start) -> Tokenizer:
    """A checkpoint's own tokenizer, unless --bpe-model or --new-token-layers replaces it for fine-tuning."""
    stored = _checkpoints_tokenizer(start)
    if stored and config.corpus.bpe_model is None and (start.resumes or not config.new_token_layers):
        return Tokenizer(stored)
    if start.path is None:
        texts = partial(training_texts, data)
        if own := family_named(config.encoder).tokenizer_for(config.model, texts, lambda: all(styles(data))):
            return Tokenizer(own)
    keeps_tokens = start.resumes or (start.path and config.new_token_layers is False)
    is_joint = config.corpus.add_data and config.corpus.bpe_model is None and not keeps_tokens
    tokenizer = _joint_tokenizer(data) if is_joint else data.tokenizer
    if stored and start.resumes and stored != tokenizer.to_bytes():
        raise UserError(
            f"--bpe-model {config.corpus.bpe_model} is not the tokenizer that {start.path} was trained with. "
            "Leave it out, or fine-tune with --init-from in a new --exp-dir."
        )
    if start.resumes and not stored and config.corpus.bpe_model is None:
        logger.warning("%s has no tokenizer, so the data's is used. If it had another, give --bpe-model.", start.path)
    return tokenizer


def training_texts(data: PreparedData) -> list[str]:
    return [text for one in data.corpora.values() for text in one.train_cuts.sample_texts(_TEXTS_PER_CORPUS)]


def as_labels(tokenizer: Tokenizer, data: PreparedData) -> Tokenizer:
    """A published model's tokens spell plain texts in its own style."""
    return Labels(tokenizer.to_bytes()) if tokenizer.is_published and not all(styles(data)) else tokenizer


def check_tokenizer_spells(data: PreparedData, tokenizer: Tokenizer, start: Start) -> None:
    """A model learns to say <unk> with a loss that falls nicely, so nothing later would show the fault."""
    for corpus in data.corpora.values():
        words = [word for text in corpus.train_cuts.sample_texts(_TEXTS_TRIED) for word in split_words(text)]
        unknown, own, allowed = _unknown(words, tokenizer), None, _MOST_UNKNOWN_WORDS * len(words)
        with suppress(UserError):
            path = corpus.own_tokenizer_path()
            if (missed := len(_unknown(words, Tokenizer.from_file(path)))) <= _MOST_UNKNOWN_IN_ANY_CASE * len(words):
                own, allowed = path, allowed + missed
        if len(unknown) > allowed:
            raise UserError(
                f"The run's tokenizer cannot spell {len(unknown) / len(words):.0%} of the words in "
                f"{corpus.manifest_dir}, such as {printable(', '.join(list(dict.fromkeys(unknown))[:3]))}. "
                f"{_remedy(data, start, own)}"
            )
        if unknown:
            notice = "The tokenizer cannot spell %d of %d words tried in %s, such as %s. They are learnt as <unk>."
            logger.warning(notice, len(unknown), len(words), corpus.manifest_dir, printable(unknown[0]))


def _unknown(words: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    unknown = {word for word in set(words) if tokenizer.unk_id in tokenizer.encode(word)}
    return [word for word in words if word in unknown]


def _remedy(data: PreparedData, start: Start, own: object) -> str:
    if start.path and start.checkpoint.model_config.published_tokens:
        return "Start from --pretrained in a new --exp-dir, which adds the tokens that are missing."
    new = f"--bpe-model {own or 'with a tokenizer for these texts'}"
    if data.config.add_data:  # no one folder's tokenizer need spell the others
        new = "--new-token-layers true without --bpe-model"
    language = f" with --language {start.checkpoint.language}" if start.checkpoint.language else " as before"
    if start.resumes:
        return f"Prepare the data{language}, or use a new --exp-dir with --init-from {start.path} and {new}."
    if start.path:
        return f"Add {new}, which starts the token layers afresh, or prepare the data{language}."
    if data.config.bpe_model is None:
        return f"Give {new}, or prepare the data up to the last stage."
    return "Leave --bpe-model out, or prepare the data with the --language that the tokenizer was made for."


def build_model(config: TrainConfig, tokenizer: Tokenizer, start: Start, world_size: int) -> Transducer:
    model = _model_with_weights(config, tokenizer, start, world_size)
    model.encoder.train_top_layers(parse_layer_count(config.train_encoder_layers))
    _explain_loss_flags(model, config, is_new=start.path is None)
    return model


def shared_language(data: PreparedData) -> str:
    """Of all corpora, or "none"."""
    languages = {uncased(corpus.language) for corpus in data.corpora.values()}
    return languages.pop() if len(languages) == 1 else "none"


def tell_language(model: Transducer, data: PreparedData, start: Start) -> None:
    """A published model is trained, scored and later decoded in the data's language, unless the run began without."""
    if model.config.published_tokens and (model.config.spoken or not start.resumes):
        model.keep_language(*_language_and_letters(data))


def _language_and_letters(data: PreparedData) -> tuple[str, str]:
    if (language := shared_language(data)) == "none":
        return "", ""
    texts = (text for one in data.corpora.values() for text in one.train_cuts.sample_texts(_TEXTS_FOR_LETTERS))
    return language, foreign_letters("".join(texts), language)


def starting_model(
    config: TrainConfig, model: Transducer, tokenizer: Tokenizer, start: Start, data: PreparedData
) -> StartingModel | None:
    """What a new run must beat: the published model as it comes, or that of --init-from with its own tokens."""
    if start.path is None and (origin := model.config.origin):
        is_whole = model.config.published_tokens > 0
        told = (model.config.spoken, model.config.own_letters) if is_whole else _language_and_letters(data)
        return StartingModel(origin[0], is_whole, published=PublishedStart(*origin, is_whole, data.language, *told))
    own = _checkpoints_tokenizer(start) or (None if start.has_new_tokens else tokenizer.to_bytes())
    if start.path is None or own is None:
        return None
    given = start.checkpoint
    stored = config.model.stored_model(given.model_config, start.path)  # the flags may say where its files are now
    stored = stored.for_language(model.config.spoken, model.config.own_letters)
    checkpoint = Checkpoint.of_model(given.build_model(config=stored), own, given.language)
    checkpoint.training_data = given.training_data
    return StartingModel(str(start.path), not start.has_new_tokens, checkpoint)


def _explain_loss_flags(model: Transducer, config: TrainConfig, is_new: bool) -> None:
    steps = config.loss.ctc_first_steps if is_new else 0
    if model.config.published_tokens and config.loss.rnnt_type != "regular":
        logger.warning("--rnnt-type has no effect, as a published model keeps its own.")
    if not (model.topology.has_joiner and model.config.has_simple_joiner):
        if config.loss.delay_penalty:
            logger.warning(
                "--delay-penalty has no effect, as it acts on the losses of a transducer with a simple joiner."
            )
    elif steps and model.config.ctc_head:
        logger.info("The first %d steps train only the CTC head.", steps)
    elif steps:
        logger.warning(
            "--ctc-first-steps has no effect without a CTC head. On little speech, the transducer may then learn "
            "to emit its tokens late; --use-ctc true prevents that."
        )


def _model_with_weights(config: TrainConfig, tokenizer: Tokenizer, start: Start, world_size: int) -> Transducer:
    seed_everything(config.seed)
    with_ctc, topology = config.loss.ctc_loss_scale > 0, topology_named(config.loss.rnnt_type)
    layers, step_seconds = parse_layer_count(config.train_encoder_layers), config.joined_seconds * world_size
    if start.path is None:
        new = config.model.new_model(tokenizer.vocab_size, with_ctc)
        model = build_within_limits(new.for_run(layers, step_seconds), topology)
        if config.gentle_start:
            model.encoder.start_gently()
        return model
    stored: Any = config.model.stored_model(start.checkpoint.model_config, start.path)
    new_tokens = stored.vocab_size != tokenizer.vocab_size or _has_another_vocabulary(config, tokenizer, start)
    start.has_new_tokens = new_tokens
    new_ctc = with_ctc and not stored.ctc_head
    if new_tokens and start.resumes:
        raise UserError(
            f"{start.path} has {stored.vocab_size} tokens and the tokenizer has {tokenizer.vocab_size}. "
            "Give its tokenizer with --bpe-model. With --init-from, another --bpe-model gets new output layers."
        )
    if new_ctc and start.resumes:
        raise UserError(f"{start.path} has no CTC head. Give --ctc-loss-scale 0, or add one with --init-from.")
    ctc_head = with_ctc or (stored.ctc_head and not new_tokens)  # a new head that is not trained would stay random
    loaded = start.checkpoint.build_model(config=stored).state_dict()  # the flags may say where its files are now
    stored = dataclasses.replace(stored, vocab_size=tokenizer.vocab_size, ctc_head=ctc_head)
    model = Transducer(stored.for_run(layers, step_seconds), topology)
    fresh = model.token_layers() if new_tokens else ("ctc_output.",) if new_ctc else ()
    model.load_state_dict({**model.state_dict(), **{k: v for k, v in loaded.items() if not k.startswith(fresh)}})
    if fresh:
        logger.info("These start afresh where the model has them: %s", ", ".join(name[:-1] for name in fresh))
    return model


def _checkpoints_tokenizer(start: Start) -> bytes | None:
    """The one in it or, as for decoding, the bpe.model beside one of icefall's."""
    stored = start.checkpoint.tokenizer
    if stored is None and start.path and (beside := start.path.with_name("bpe.model")).is_file():
        return Tokenizer.from_file(beside).to_bytes()
    return stored


def _has_another_vocabulary(config: TrainConfig, tokenizer: Tokenizer, start: Start) -> bool:
    """Whether the token ids mean something else than in the checkpoint, although there are as many."""
    if start.resumes or config.new_token_layers is not None:
        return not start.resumes and bool(config.new_token_layers)
    if (own := _checkpoints_tokenizer(start)) is not None:
        return Tokenizer(own).tokens_txt() != tokenizer.tokens_txt()
    # `prepare` trains its tokenizers itself, so icefall has not trained with one of those.
    folder = config.corpus.bpe_model.parent.parent if config.corpus.bpe_model else config.corpus.data_dir
    is_new = bool(read_description(folder)) or (config.corpus.bpe_model is None and bool(config.corpus.add_data))
    logger.warning(
        "%s has no tokenizer, and this run's is taken for %s. If that is wrong, give --new-token-layers %s.",
        start.path,
        *(("a new one", "false") if is_new else ("its own", "true")),
    )
    return is_new


def _warn_of_mixed_case(samples: Mapping[PreparedData, list[str]]) -> None:
    """Each language may have a case of its own, but a model cannot hear in which style to write one language."""
    cases = {corpus: case for corpus, texts in samples.items() if (case := _usual_case(texts))}
    for (one, case), (other, other_case) in itertools.combinations(cases.items(), 2):
        languages = {uncased(one.language), uncased(other.language)}
        if case != other_case and (len(languages) == 1 or "none" in languages):
            notice = "The texts of %s are in %s case, and those of %s in %s case. Prepare both with one --language."
            logger.warning(notice, one.data_dir, case, other.data_dir, other_case)


def _usual_case(texts: list[str]) -> str | None:
    cased = (text for text in texts if text.upper() != text.lower())
    counts = Counter("upper" if text.isupper() else "lower" if text.islower() else "mixed" for text in cased)
    return counts.most_common(1)[0][0] if counts else None


def _joint_tokenizer(data: PreparedData) -> Tokenizer:
    """The first corpus's if it suits them all, or else one for all their texts. Every rank arrives at the same."""
    samples = {corpus: corpus.train_cuts.sample_texts(_TEXTS_PER_CORPUS) for corpus in data.corpora.values()}
    _warn_of_mixed_case(samples)
    texts = [text for sample in samples.values() for text in sample]
    follows_text = read_description(data.data_dir).get("vocabulary_follows_text")
    suitable = size_for_text(texts) if follows_text else 0
    has_grown = follows_text and suitable > max(data.tokenizer.vocab_size, size_for_text(samples[data]))
    if not has_grown and not any(data.tokenizer.unk_id in data.tokenizer.encode(text) for text in texts):
        return data.tokenizer
    size = max(data.tokenizer.vocab_size, suitable, 2 * len(set().union(*texts)))
    tokenizer = train_tokenizer(texts, "unigram", size)
    logger.info(
        "The tokenizer of %s %s the added data. One of %d tokens is made for all.",
        data.data_dir,
        "is too small for" if has_grown else "cannot spell",
        tokenizer.vocab_size,
    )
    return tokenizer
