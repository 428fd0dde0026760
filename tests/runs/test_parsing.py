import pytest

from psstrategy.runs import Run, parsing

LOSS_FILE_TEXT = "step\tloss\titer_time\n1\t2.5\t1200.5\n2\t1.25\tnan\n"


def read_steps(tmp_path, content):
    data = content if isinstance(content, bytes) else content.encode()
    (tmp_path / "x_loss.tsv").write_bytes(data)
    return Run.load(tmp_path / "x").steps


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LOSS_FILE_TEXT.replace("\n", "\r\n"),
        LOSS_FILE_TEXT.replace("\n", "\r"),
        LOSS_FILE_TEXT.rstrip(),
        LOSS_FILE_TEXT.replace("\t", ", "),
        LOSS_FILE_TEXT.replace("\t", "   "),
        LOSS_FILE_TEXT.replace("\t", ";").replace(".", ","),
        LOSS_FILE_TEXT.replace("1200.5", "1,200.5") + "\t\t\n\n",
        LOSS_FILE_TEXT.replace("nan", ""),
        LOSS_FILE_TEXT.replace("\n", "\t\n"),
        LOSS_FILE_TEXT + "2\t1.25\tnan\n",
        "My run\n\n" + LOSS_FILE_TEXT.upper().replace("_", " "),
        '"note","loss","step","iter_time"\n"a, b","2.5","1.0","1200.5"\n\n,1.25,2,\n',
    ],
)
def test_a_file_saved_another_way_reads_the_same(tmp_path, text):
    assert read_steps(tmp_path, text).equals(read_steps(tmp_path, LOSS_FILE_TEXT))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LOSS_FILE_TEXT.encode("utf-16"), "not UTF-8"),
        (LOSS_FILE_TEXT.partition("\n")[2], "needs a header line"),
        (LOSS_FILE_TEXT.replace("1200.5", "1,200"), "line 2: iter_time has a comma"),
        (LOSS_FILE_TEXT.replace("1.25", "#DIV/0!"), "line 3: loss must be a plain number"),
        (LOSS_FILE_TEXT + "Total\t3.75\t1200.5\n", "line 4: step"),
        (LOSS_FILE_TEXT + "\t3.75\t1200.5\n", "line 4: step must be an integer"),
        (LOSS_FILE_TEXT + "2\t9\t9\n", "conflicting rows for step 2"),
        ("step,loss,iter_time\n1,2,5,1200,5\n", "more cells than the header"),
        ("step,loss,loss,iter_time\n", "two columns named loss"),
    ],
)
def test_ambiguous_file_is_rejected_with_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_steps(tmp_path, content)


def test_oversized_file_is_rejected_before_reading(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="the limit is"):
        read_steps(tmp_path, LOSS_FILE_TEXT)
