"""The pipelines for classes, entities and answers."""

import json
import math

import jax
import numpy as np
import pytest

import flaxmodels as fm
from flaxmodels.pipelines.entities import TaggedText
from flaxmodels.sharding import make_mesh
from tests.support.checkpoints import (
    assert_same_guesses,
    run_command,
    tiny_loaded,
    torch_folder,
    ultrabert_tokenizer,
)
from tests.support.heads import TAGS, scored_answers
from tests.support.helpers import assert_close

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.usefixtures("quick_compile")

TEXTS = ["the sky is blue, she says.", "a rose is a rose. " * 3, "it"]
CONTEXT = "the cat is in the hall, and a dog sits by the door. is the sun up? it is not."


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    torch_folder(folder, "modernbert", "sequence-classification", num_labels=3)
    return folder


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    torch_folder(folder, "ultrabert", "token-classification", id2label=dict(enumerate(TAGS)))
    return folder


@pytest.fixture(scope="module")
def answerer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answerer")
    torch_folder(folder, "modernbert", "question-answering")
    return folder


def assert_same(found, expected):
    plain = jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, expected)
    assert_same_guesses(found, plain, 1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": None}, {"top_k": 1}, {"truncation": True, "max_length": 12, "top_k": 2}],
    ids=str,
)
def test_classes_are_transformers(classifier, options):
    ours = fm.pipeline("text-classification", classifier)
    theirs = transformers.pipeline("text-classification", str(classifier))
    pairs = [{"text": text, "text_pair": TEXTS[1]} for text in TEXTS]
    for inputs in (TEXTS, TEXTS[1], pairs, pairs[0]):
        assert_same(ours(inputs, **options), theirs(inputs, **options))


@pytest.mark.parametrize(
    ("family", "problem", "labels"),
    [("ultrabert", "regression", 1), ("llama", "multi_label_classification", 3)],
)
def test_the_problem_type_decides_the_scores(tmp_path, family, problem, labels):
    torch_folder(
        tmp_path, family, "sequence-classification", problem_type=problem, num_labels=labels
    )
    ours = fm.pipeline("text-classification", tmp_path, top_k=None)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, attn_implementation="eager"
    )
    theirs = transformers.pipeline(
        "text-classification", model, tokenizer=str(tmp_path), top_k=None
    )
    assert_same(ours(TEXTS), theirs(TEXTS))


def test_class_scores_do_not_depend_on_the_batch_or_the_devices(classifier):
    expected = list(fm.pipeline("text-classification", classifier).logits(TEXTS))
    spread = fm.pipeline(
        "text-classification", classifier, mesh=make_mesh(fsdp=1), batch_tokens=512
    )
    found = list(spread.logits(TEXTS[::-1] * 9))
    assert_close(np.stack(found), np.stack(expected[::-1] * 9))


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("strategy", ["none", "simple", "first", "max", "average"])
def test_entities_are_transformers(tagger, strategy):
    ours = fm.pipeline("token-classification", tagger, aggregation_strategy=strategy)
    theirs = transformers.pipeline("ner", str(tagger), aggregation_strategy=strategy)
    assert_same(ours(TEXTS, ignore_labels=[]), theirs(TEXTS, ignore_labels=[]))
    assert ours(TEXTS[0])
    assert_same(ours(TEXTS[0]), theirs(TEXTS[0]))
    words = TEXTS[0].split()
    assert_same(ours(words, is_split_into_words=True), theirs(words, is_split_into_words=True))


def test_each_token_of_a_long_text_is_tagged_in_the_window_that_has_it_most_central(tagger):
    pipe, model = fm.pipeline("ner", tagger), fm.load(tagger)
    empty, (_, tokens, logits) = pipe.logits(["", CONTEXT], max_length=32, stride=10)
    rows = [[1, *tokens.ids[start : start + 30], 2] for start in (0, 20, 40)]
    alone = model(**{k: np.array(v) for k, v in _padded(rows).items()}).logits
    expected = [alone[0, 1:26], alone[1, 6:26], alone[2, 6 : len(rows[2]) - 1]]
    assert_close(logits, np.concatenate(expected))
    assert empty[2].shape == (0, len(TAGS))


def _padded(rows):
    ids = np.array([row + [0] * (32 - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": ids > 0}


def test_words_end_at_punctuation_and_at_each_chinese_character():
    tokenizer, text = ultrabert_tokenizer(), "In\nZürich,  Ada Lovelace's 北京大学 404"
    (tokens,) = tokenizer.locate([text])
    starts = {"Z": "B-X", "A": "B-Y", "L": "I-Y", "北": "B-X", "京": "I-X", "4": "B-Y"}
    # Only a word's first token is tagged well. One of white space takes its word's tag.
    tags = [starts.get(text[start:].lstrip()[0], "O") for start, _ in tokens.offsets]
    tagged = TaggedText(text, tokens, np.eye(5)[[TAGS.index(tag) for tag in tags]], TAGS, tokenizer)
    found = tagged.results("words", ["O"])
    assert [each["word"] for each in found] == ["Zürich", "Ada Lovelace", "北京", "404"]
    assert all(text[each["start"] : each["end"]] == each["word"] for each in found)


@pytest.mark.parametrize(("length", "stride"), [(384, 128), (32, 8)])
def test_answers_are_the_likeliest_spans_of_any_window(answerer, length, stride):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(answerer)
    tokenizer = transformers.AutoTokenizer.from_pretrained(answerer)
    pipe = fm.pipeline("question-answering", answerer, max_seq_len=length, doc_stride=stride)
    questions = [" is it up?", "who sits?"]
    results = pipe(question=questions, context=CONTEXT, align_to_words=False)
    for question, found in zip(questions, results, strict=True):
        absent, spans = scored_answers(model, tokenizer, question, CONTEXT, length, stride, True)
        assert found["answer"] == CONTEXT[found["start"] : found["end"]] == spans[0][1]
        assert found["score"] == pytest.approx(math.exp(spans[0][0]), rel=1e-4)
    every = pipe(
        [{"question": q, "context": CONTEXT} for q in questions],
        top_k=9999,
        handle_impossible_answer=True,
    )[-1]
    (nothing,) = [each for each in every if not each["answer"]]
    assert nothing["score"] == pytest.approx(math.exp(absent), rel=1e-4)
    assert every == sorted(every, key=lambda each: -each["score"])
    cut = [CONTEXT[at - 1 : at + 1] for each in every for at in (each["start"], each["end"])]
    assert not any(len(pair) == 2 and pair.isalpha() for pair in cut)


@pytest.mark.parametrize(
    ("task", "inputs", "options", "message"),
    [
        ("sequence-classification", ["a", 3], {}, "Text 2 must be a string"),
        ("sequence-classification", {"txet": "a"}, {}, "keys text and text_pair"),
        ("sequence-classification", "a b c d", {"max_length": 4}, "Text 1 has .* the limit is 4"),
        ("sequence-classification", "a", {"top_k": 0}, "top_k must be at least 1"),
        ("token-classification", "a", {"aggregation_strategy": "mean"}, "must be one of"),
        ("token-classification", "a", {"max_length": 8, "stride": 8}, "from 0 to 7"),
        ("token-classification", "a", {"is_split_into_words": True}, "list of words"),
        ("question-answering", "who?", {}, "a question and a context"),
        ("question-answering", [(" ", "a")], {}, "Question 1: the question is empty"),
        ("question-answering", [(CONTEXT, "a")], {"max_seq_len": 16}, "no room for its context"),
    ],
)
def test_bad_input_is_named(task, inputs, options, message):
    pipe = fm.pipeline(task.replace("sequence", "text"), tiny_loaded(head=task))
    with pytest.raises(fm.UserError, match=message):
        pipe(inputs, **options)


@pytest.mark.parametrize(
    ("task", "name"), [("text-classification", "classifier"), ("ner", "tagger")]
)
def test_nan_is_no_class(request, task, name):
    model = fm.load(request.getfixturevalue(name))
    broken = fm.LoadedModel(model.model, jax.tree.map(lambda x: x * np.nan, model.params))
    with pytest.raises(fm.UserError, match="NaN or infinity"):
        fm.pipeline(task, broken, tokenizer=model.tokenizer)(TEXTS)


def test_predict_takes_its_task_from_the_head(capsys, tmp_path, classifier, tagger, answerer):
    def predicted(*arguments):
        status, out, err = run_command(capsys, "predict", *arguments)
        return json.loads(out) if "--json" in arguments else (status, out, err)

    (table := tmp_path / "a.csv").write_text(f'id,question,body\n1,is it up?,"{CONTEXT}"\n')
    expected = fm.pipeline("text-classification", classifier)([("is it up?", CONTEXT)])
    found = predicted(
        classifier, "-f", table, "--column=text=question", "--column=text_pair=body", "--json"
    )
    assert_same(found, expected)
    label, score = expected[0].values()
    assert predicted(classifier, "is it up?", "--pair", CONTEXT)[1] == f"1\t{score:.4f}\t{label}\n"
    expected = fm.pipeline("ner", tagger)(TEXTS[0], aggregation_strategy="words")
    assert_same(predicted(tagger, TEXTS[0], "--json"), expected)
    expected = fm.pipeline("question-answering", answerer)("is it up?", CONTEXT)
    assert_same(predicted(answerer, "-f", table, "--column", "context=body", "--json"), [expected])
    for arguments, message in [
        ((answerer, "who?"), "give --context"),
        ((tagger, "a", "--top-k=2"), "takes no --top-k"),
    ]:
        status, _, err = predicted(*arguments)
        assert (status, message in err) == (2, True)
