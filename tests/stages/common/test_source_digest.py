import shutil

from rcnn.stages.common.source_digest import digest_source_files


def test_digest_source_files_depends_only_on_relative_paths_and_bytes(tmp_path):
    original = tmp_path / "original"
    (original / "package").mkdir(parents=True)
    (original / "package" / "module.py").write_text("value = 1")
    expected = digest_source_files(original)

    copy = shutil.copytree(original, tmp_path / "copy")
    (copy / "notes.txt").touch()
    assert digest_source_files(copy) == expected

    module = (copy / "package" / "module.py").rename(copy / "package" / "renamed.py")
    renamed = digest_source_files(copy)
    module.write_text("value = 2")
    assert len({expected, renamed, digest_source_files(copy), digest_source_files(original, copy)}) == 4
