"""An output folder that appears whole or not at all, and replaces nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def require_vacant(folder: Path, beside: Path | None = None) -> None:
    if folder.exists() and (not folder.is_dir() or any(path != beside for path in folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder: choose another, or remove it")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder whose content becomes `folder`'s on success. Its parent is scratch space on the same disk."""
    require_vacant(folder)
    folder = folder.resolve()
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".unfinished-", dir=folder if exists else folder.parent) as scratch:
        staged = Path(scratch, "staged")
        staged.mkdir()
        yield staged
        require_vacant(folder, beside=Path(scratch))
        if exists:  # it may be a mount point or a shell's working folder, so it stays
            for file in list(staged.iterdir()):
                file.rename(folder / file.name)
        else:
            staged.rename(folder)
