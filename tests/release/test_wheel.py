from zipfile import ZipFile


def test_the_wheel_holds_the_whole_package_and_nothing_else(source, build):
    names = {name for name in ZipFile(build(source)).namelist() if ".dist-info/" not in name}
    files = [path for path in (source / "ascend_zoo").rglob("*") if path.is_file()]
    assert names == {path.relative_to(source).as_posix() for path in files}
    data = "py.typed", "plugin/config/migration.yaml", "models/qwen/gate.yaml", "models/qwen/quantize.yaml"
    assert {f"ascend_zoo/{name}" for name in (*data, "models/qwen/miniatures/qwen.json")} <= names
