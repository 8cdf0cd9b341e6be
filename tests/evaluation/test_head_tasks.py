"""The tasks classification, ner and qa, against the metrics of other libraries."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

import flaxmodels as fm
from flaxmodels import readers
from flaxmodels.evaluation.head_tasks import Classification, NamedEntities, QuestionAnswering
from flaxmodels.evaluation.metrics import answer_metrics, class_metrics, entity_metrics
from flaxmodels.pipelines import TextClassificationPipeline
from flaxmodels.targets.classes import MULTIPLE, REGRESSION, SINGLE
from tests.evaluation.samples import sentences, write_lines
from tests.support.checkpoints import tiny_loaded, torch_folder, ultrabert_tokenizer
from tests.support.heads import TAGS, answer_loss, scored_answers, word_logits

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
sklearn = pytest.importorskip("sklearn.metrics")
seqeval = pytest.importorskip("seqeval.metrics")
torchmetrics = pytest.importorskip("torchmetrics.functional.text")

quickly = settings(derandomize=True, deadline=None, max_examples=50)


def sklearn_metrics(found, wanted, count):
    with warnings.catch_warnings(action="ignore"):
        macro = sklearn.f1_score(wanted, found, average="macro")
        return {
            "accuracy": sklearn.accuracy_score(wanted, found),
            "f1": sklearn.f1_score(wanted, found) if count == 2 else macro,
            "f1_macro": macro,
            "matthews": sklearn.matthews_corrcoef(wanted, found),
        }


def seqeval_metrics(found, wanted):
    names = ("f1", "precision", "recall", "accuracy")
    with warnings.catch_warnings(action="ignore"):
        return {name: getattr(seqeval, f"{name}_score")(wanted, found) for name in names}


def squad_metrics(found, questions):
    guesses = [{"id": n, "prediction_text": text} for n, text in enumerate(found)]
    wanted = [
        {"id": n, "answers": {"text": [text for text, _ in each.answers] or [""]}}
        for n, each in enumerate(questions)
    ]
    return {name: x.item() / 100 for name, x in torchmetrics.squad(guesses, wanted).items()}


def assert_scores(result, expected):
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@quickly
@given(seed=st.integers(0, 99), count=st.integers(2, 6), size=st.integers(1, 12))
def test_class_metrics_are_scikit_learns(seed, count, size):
    rng = np.random.default_rng(seed)
    logits, wanted = rng.standard_normal((size, count)), rng.integers(count, size=size)
    expected = sklearn_metrics(logits.argmax(-1), wanted, count)
    assert_scores(class_metrics(logits, wanted, SINGLE), expected)
    flags = rng.integers(2, size=logits.shape)
    expected = {
        name: sklearn.f1_score(flags, logits > 0, average=average, zero_division=0)
        for name, average in (("f1", "micro"), ("f1_macro", "macro"))
    }
    expected["accuracy"] = sklearn.accuracy_score(flags, logits > 0)
    assert_scores(class_metrics(logits, flags, MULTIPLE), expected)


@quickly
@given(
    st.lists(
        st.lists(st.tuples(*[st.sampled_from([*TAGS, "E-X", "S-X", "B-a-b"])] * 2), min_size=1),
        min_size=1,
    )
)
def test_entity_metrics_are_seqevals(pairs):
    found, wanted = ([[pair[side] for pair in words] for words in pairs] for side in (0, 1))
    assert_scores(entity_metrics(found, wanted), seqeval_metrics(found, wanted))


@quickly
@given(st.lists(st.lists(st.text("aAn the,.é", max_size=9), min_size=1, max_size=3), min_size=1))
def test_answer_metrics_are_squads(texts):
    found = [each[0] for each in texts]
    questions = [
        readers.Question("", "", "", [readers.Answer(text, 0) for text in each[1:]], "")
        for each in texts
    ]
    assert_scores(answer_metrics(found, questions), squad_metrics(found, questions))


def test_chinese_answers_are_scored_by_character_too():
    question = readers.Question("", "", "", [readers.Answer("北京大学。", 0)], "")
    assert answer_metrics(["北京"], [question]) == {
        "f1": 0,
        "exact_match": 0,
        "f1_characters": 2 / 3,
    }


def test_regression_of_pairs(tmp_path):
    model = torch_folder(tmp_path, "ultrabert", "sequence-classification", num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    pairs, wanted = list(itertools.pairwise(sentences(9, longest=4))), np.arange(8) % 5 / 2
    rows = [f"{a}\t{b}\t{score}\n" for (a, b), score in zip(pairs, wanted, strict=True)]
    (data := tmp_path / "sts.tsv").write_text("".join(["sentence1\tsentence2\tscore\n", *rows]))
    found = [model(torch.tensor([tokenizer(*pair).input_ids])).logits.item() for pair in pairs]
    result = fm.evaluate(tmp_path, "classification", data, mesh=None)
    assert result["settings"]["problem_type"] == REGRESSION
    expected = {
        "pearson": scipy.stats.pearsonr(found, wanted)[0],
        "spearman": scipy.stats.spearmanr(found, wanted)[0],
        "mse": sklearn.mean_squared_error(wanted, found),
    }
    assert_scores(result, expected)


@pytest.mark.parametrize(
    ("task", "head", "record", "message"),
    [
        ("classification", "sequence", {"text": "a", "label": "oos"}, "line 1: the label 'oos'"),
        ("classification", "sequence", {"text": "a", "label": -1}, "the label -1 is none"),
        ("classification", "token", {"text": "a", "label": 0}, "needs a sequence-classification"),
        ("ner", "token", {"tokens": ["a", "b"], "tags": ["O", "B-X"]}, "none of the data's"),
        ("ner", "token", {"tokens": ["a", "b"], "tags": [0, 1]}, "none of the data's"),
    ],
)
def test_labels_that_the_model_lacks_are_refused(tmp_path, task, head, record, message):
    with pytest.raises(fm.UserError, match=message):
        fm.evaluate(
            tiny_loaded(head=f"{head}-classification"),
            task,
            write_lines(tmp_path / "a.jsonl", [record]),
        )


def check_classes(folder, model, data, **options):
    """Each of these compares predictions and scores with PyTorch's, and gives the main score."""
    tokenizer, task = transformers.AutoTokenizer.from_pretrained(folder), Classification(data)
    texts, ids = [record.text for record in task.records], model.config.label2id
    with torch.inference_mode():
        found = [
            model(torch.tensor([row])).logits.argmax().item() for row in tokenizer(texts).input_ids
        ]
    ours = TextClassificationPipeline(fm.load(folder)).logits(texts)
    assert [logits.argmax() for logits in ours] == found
    expected = sklearn_metrics(found, [ids[record.label] for record in task.records], len(ids))
    assert_scores(fm.evaluate(folder, "classification", data, **options), expected)
    return expected["accuracy"]


def check_entities(folder, model, data, **options):
    tokenizer, task = transformers.AutoTokenizer.from_pretrained(folder), NamedEntities(data)
    with torch.inference_mode():
        ids = [word_logits(model, tokenizer, each.words).argmax(-1) for each in task.records]
    found = [[model.config.id2label[tag] for tag in tags.tolist()] for tags in ids]
    assert task.predict(fm.load(folder)) == found
    expected = seqeval_metrics(found, [list(record.tags) for record in task.records])
    assert_scores(fm.evaluate(folder, "ner", data, **options), expected)
    return expected["f1"]


def check_answers(folder, model, data, length, stride, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    task, found = QuestionAnswering(data, max_length=length, stride=stride), []
    for record in task.records:
        absent, spans = scored_answers(
            model, tokenizer, record.question, record.context, length, stride
        )
        found.append("" if task.unanswerable and absent > spans[0][0] else spans[0][1])
    assert task.predict(fm.load(folder)) == found
    expected = squad_metrics(found, task.records)
    assert_scores(
        fm.evaluate(folder, "qa", data, max_length=length, stride=stride, **options), expected
    )
    return expected["f1"]


def train_briefly(model, loss_of, records, steps):
    optimizer, rng = (
        torch.optim.Adam(model.parameters(), 3e-3, fused=True),
        np.random.default_rng(0),
    )
    for _ in range(steps):
        sum(loss_of(records[at]) for at in rng.choice(len(records), 8)).backward()
        optimizer.step()
        optimizer.zero_grad()


def trained(task, folder, records, steps, tokenizer=None, length=384, stride=128):
    """Saves a tiny model that PyTorch has trained on the records, and returns it."""
    labels = {
        "classification": lambda: {record.label for record in records},
        "ner": lambda: {tag for record in records for tag in record.tags},
        "qa": lambda: {"start", "end"},
    }[task]()
    ids = {label: number for number, label in enumerate(sorted(labels))}
    settings = {"id2label": dict(enumerate(ids)), "label2id": ids, "num_hidden_layers": 2}
    settings |= {"vocab_size": len(tokenizer)} if tokenizer else {}
    head = fm.evaluation.TASKS[task].head
    model = torch_folder(
        folder, "modernbert", head, tokenizer, classifier_pooling="mean", **settings
    )
    theirs = transformers.AutoTokenizer.from_pretrained(folder)

    def loss_of(record):
        if task == "qa":
            return sum(answer_loss(model, theirs, record, length, stride))
        if task == "ner":
            logits, labels = word_logits(model, theirs, record.words), record.tags
        else:
            logits, labels = (
                model(torch.tensor([theirs(record.text).input_ids])).logits,
                [record.label],
            )
        return torch.nn.functional.cross_entropy(logits, torch.tensor([ids[x] for x in labels]))

    train_briefly(model, loss_of, records, steps)
    model.save_pretrained(folder)
    return model


def test_scores_on_eight_devices_are_pytorchs(tmp_path):
    texts = sentences(30, longest=7)
    labelled = [{"text": text, "label": "abc"[len(text) % 3]} for text in texts]
    data = write_lines(tmp_path / "classes.jsonl", labelled)
    model = trained("classification", tmp_path / "a", list(readers.read_labelled(data)), 2)
    assert check_classes(tmp_path / "a", model, data, batch_tokens=256) > 0

    kinds = {"cat": "B-X", "dog": "I-X", "sun": "B-Y"}
    tagged = [{"tokens": text, "tags": [kinds.get(w, "O") for w in text.split()]} for text in texts]
    data = write_lines(tmp_path / "tags.jsonl", tagged)
    model = trained("ner", tmp_path / "b", list(readers.read_tagged(data)), 8)
    assert check_entities(tmp_path / "b", model, data, batch_tokens=256) > 0

    asked = [
        {
            "question": "who?",
            "context": text,
            "answers": [{"text": "cat", "answer_start": at}][: at >= 0],
        }
        for text in sentences(12, longest=16)
        for at in [text.find("cat")]
    ]
    data = write_lines(tmp_path / "questions.jsonl", asked)
    model = trained("qa", tmp_path / "c", list(readers.read_questions(data)), 4, None, 32, 8)
    assert check_answers(tmp_path / "c", model, data, 32, 8, batch_tokens=256) > 0


@pytest.mark.slow
def test_clinc150(shared, tmp_path):
    data = shared / "data/clinc150/data_full.json"
    records = list(readers.read_labelled(data, split="train"))
    model = trained("classification", tmp_path, records, 150, ultrabert_tokenizer())
    assert check_classes(tmp_path, model, data) > 0.02


@pytest.mark.slow
def test_wnut17(shared, tmp_path):
    data = shared / "data/wnut17/emerging.test.annotated"
    records = [each for each in readers.read_tagged(data) if set(each.tags) != {"O"}]
    model = trained("ner", tmp_path, records, 150, ultrabert_tokenizer())
    assert check_entities(tmp_path, model, data) > 0.02


@pytest.mark.slow
@pytest.mark.parametrize("language", ["en", "zh"])
def test_xquad(shared, tmp_path, language):
    data = shared / f"data/xquad/xquad.{language}.json"
    records = list(readers.read_questions(data))[:40]
    model = trained("qa", tmp_path, records, 25, ultrabert_tokenizer())
    assert check_answers(tmp_path, model, data, 384, 128, mesh=None) > 0.002
