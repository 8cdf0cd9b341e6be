"""Public data sets, read as they are published. The counts are their authors'."""

import pytest

from flaxmodels import readers


@pytest.mark.parametrize(
    ("read", "source", "split", "count"),
    [
        (readers.read_labelled, "clinc150/data_full.json", "train", 15000),
        (readers.read_labelled, "clinc150", "validation", 3000),
        (readers.read_labelled, "clinc150/data_full.json#test+oos_test", "train", 5500),
        (readers.read_texts, "clinc150/data_full.json", "test", 4500),
        (readers.read_tagged, "wnut17/wnut17train.conll", "test", 3394),
        (readers.read_tagged, "wnut17", "train", 3394),
        (readers.read_tagged, "wnut17", "validation", 1009),
        (readers.read_tagged, "wnut17", "test", 1287),
        (readers.read_pairs, "scifact", "train", 919),
        (readers.read_texts, "scifact/corpus.jsonl", None, 5183),
        (readers.read_texts, "gutenberg", "test", 4),
        (readers.read_texts, "wikitext2", "test", 1),
        (readers.read_conversations, "self_instruct/seed_tasks.jsonl", None, 175),
        (readers.read_conversations, "self_instruct/user_oriented_instructions.jsonl", None, 252),
        (readers.read_preferences, "qa_feedback/dev_pairs.jsonl", None, 488),
    ],
)
def test_every_record_is_read(shared, read, source, split, count):
    assert len(list(read(f"{shared}/data/{source}", split=split))) == count


@pytest.mark.parametrize("language", ["en", "zh"])
def test_xquads_answers_lie_at_their_offsets(shared, language):
    questions = list(readers.read_questions(shared / f"data/xquad/xquad.{language}.json"))
    assert len({question.id for question in questions}) == 1190
    assert all(q.context.startswith(*q.answers[0]) for q in questions)


def test_scifact(shared):
    beir = readers.read_beir(shared / "data/scifact")
    assert (len(beir.queries), sum(map(len, beir.qrels.values()))) == (300, 339)
    assert sum(1 for _ in beir.corpus()) == 5183
