import shutil

import pytest

from psstrategy.launch.backends.output_collector import OutputCollector, list_file_versions


class FakeNode:
    """A copy of the working directory."""

    def __init__(self, collector, working_dir, name):
        self.directory = shutil.copytree(working_dir, working_dir.with_name(name))
        self.read_paths = []
        self._collector, self._name = collector, name
        self._initial_versions = self.list_versions()

    def list_versions(self):
        return list_file_versions(self.directory)

    def read_chunks(self, relative_path):
        self.read_paths.append(relative_path)
        yield (self.directory / relative_path).read_bytes()

    def collect_outputs(self):
        self._collector.collect_outputs(
            self._name, self._initial_versions, self.list_versions, self.read_chunks
        )


@pytest.fixture
def working_dir(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "train.py").write_text("shipped")
    return tmp_path / "work"


@pytest.fixture
def create_node(tmp_path, working_dir):
    collector = OutputCollector(working_dir, tmp_path / "replaced")
    return lambda name: FakeNode(collector, working_dir, name)


def read_tree(directory):
    return {path: (directory / path).read_text() for path in list_file_versions(directory)}


def test_only_changed_files_are_copied_and_each_once(create_node, working_dir):
    node = create_node("node")
    for name in ("results", "__pycache__"):
        (node.directory / name).mkdir()
        (node.directory / name / "model é.txt").write_text("weights")
    (working_dir / "train.py").write_text("edited during the job")
    node.collect_outputs()
    node.collect_outputs()
    assert node.read_paths == ["results/model é.txt"]
    assert read_tree(working_dir) == {
        "train.py": "edited during the job",
        "results/model é.txt": "weights",
    }


def test_replaced_files_are_kept_unless_identical(create_node, working_dir, tmp_path):
    nodes = [create_node(name) for name in ("first", "second", "third")]
    (working_dir / "scores.txt").write_text("not shipped")
    for node, content in zip(nodes, ["one", "two", "two"], strict=True):
        (node.directory / "scores.txt").write_text(content)
        node.collect_outputs()
    assert (working_dir / "scores.txt").read_text() == "two"
    assert read_tree(tmp_path / "replaced") == {
        "scores.txt.1": "not shipped",
        "scores.txt.2": "one",
    }


def test_failed_transfer_raises_and_leaves_local_file_unchanged(create_node, working_dir):
    def read_half(relative_path):
        yield b"partial"
        raise TimeoutError

    node = create_node("node")
    (node.directory / "train.py").write_text("new content")
    node.read_chunks = read_half
    with pytest.raises(TimeoutError):
        node.collect_outputs()
    assert read_tree(working_dir) == {"train.py": "shipped"}
