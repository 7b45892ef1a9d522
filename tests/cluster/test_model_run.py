"""`model run` makes features of a model's scores, once, however often it is stopped."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from featurectl import FeatureStore, InputError, StoreError
from featurectl.inference_hooks import runs
from tests.cluster.conftest import kill, shares_ray, when_running
from tests.conftest import at, run
from tests.models.conftest import NOW, Net, assert_scores, direct, matrix, offline, open_shop, request
from tests.models.test_text import EMBEDDER

pytestmark = shares_ray
MORE = """
entity row { row: int }
source scores { row: int  score: float  t: timestamp @time }
source vectors { row: int  embedding: vector(384)  t: timestamp @time }
view scored from scores by row { times = count()  score = last(score) }
view embedded from vectors by row { times = count()  embedding = last(embedding) }
service results { use scored.*, embedded.* }
"""
ROWS = 1_000


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with open_shop(folder, MORE) as store:
        training = offline(store, request(ROWS))
        store.register_model("net", Net(), "shop", training)
        pq.write_table(pa.table(request(ROWS) | {"row": range(ROWS), "t": [NOW] * ROWS}), folder / "rows.parquet")
        yield store, folder, training


def results(store, rows):
    return store.get_online_features("results", {"row": list(range(rows))})


def test_a_run_that_is_stopped_goes_on_with_no_duplicates(shop, cluster, monkeypatch):
    store, folder, training = shop
    monkeypatch.setattr(runs, "_PART_ROWS", 300)

    def interrupt(done, total):
        assert (done, total) == (300, ROWS)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="300 events are in the log"):
        store.run_model("net", folder / "rows.parquet", "scores", on_progress=interrupt)
    with when_running(cluster, "(Scorer)", kill):
        ran = store.run_model("net", folder / "rows.parquet", "scores")
    assert (ran.events, ran.already_scored) == (700, 300)
    again = store.run_model("net", folder / "rows.parquet", "scores")
    assert (again.events, again.already_scored) == (0, ROWS)
    found = results(store, ROWS)
    assert found["scored__times"].to_pylist() == [1] * ROWS
    assert_scores(found["scored__score"].to_pylist(), direct(Net(), matrix(training)))


def test_the_command_embeds_text(shop, cluster, monkeypatch):
    (store, folder, _), texts = shop, ["The flight left late.", "", "東京 " * 400, "Fog closed a runway."]
    store.register_text_model("embed", EMBEDDER)
    (folder / "texts.jsonl").write_text("".join(json.dumps({"row": n, "text": t}) + "\n" for n, t in enumerate(texts)))
    monkeypatch.setenv("FEATURECTL_RAY_ADDRESS", cluster.address)
    arguments = "embed", "texts.jsonl", "--into", "vectors", "--column", "embedding", "--at", at(5).isoformat()
    printed = run(folder, "model", "run", *arguments)
    assert (printed.stdout, printed.stderr) == (
        "Wrote 4 scores of embed version 1 to vectors.\n",
        "scored 4 of 4 rows\n",
    )
    tokenizer, encoder = (
        kind.from_pretrained(EMBEDDER) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    with torch.no_grad():
        means = [
            encoder(**tokenizer(t, truncation=True, max_length=256, return_tensors="pt"))[0].mean(1) for t in texts
        ]
    assert_scores(results(store, 4)["embedded__embedding"].to_pylist(), normalize(torch.cat(means)).numpy())


def test_a_model_that_fails_is_reported(shop, cluster, monkeypatch):
    monkeypatch.setenv("FEATURECTL_MODEL_COMPILE", "no_such_backend")
    with FeatureStore(shop[1]) as store, pytest.raises(StoreError, match="model `net` version 1 failed: .*backend"):
        store.run_model("net", shop[1] / "rows.parquet", "scores", at=at(9))


@pytest.mark.parametrize(
    ("text", "options", "error"),
    [
        ("row,user,basket,t\n1,2,3,2020-01-01\n2,x,3,2020-01-01", {}, "line 3, column `user`"),
        ("row,user,basket,t\n1,2,3,2020-01-01\n2,2,3,2999-01-01", {}, "line 3, .* in the future"),
        ("row,user,basket\n1,2,3", {}, "no column `t`[^$]*`--at`"),
        ('{"user": 2, "basket": 3, "t": "2020-01-01"}', {}, "no column `row`"),
        ("", {"column": "scor"}, "did you mean `score`"),
        ("", {"into": "vectors", "column": "embedding"}, r"has type vector\(384\), but .* gives a float"),
        ("", {"time": "t", "at": at(1)}, "`--time` or `--at`"),
    ],
)
def test_bad_input_writes_nothing(text, options, error, shop, cluster, tmp_path):
    (store, *_), file = shop, tmp_path / "rows"
    file.write_text(text + "\n")
    before = [source.events for source in store.status().sources]
    with pytest.raises(InputError, match=error):
        store.run_model("net", file, **{"into": "scores"} | options)
    assert [source.events for source in store.status().sources] == before
