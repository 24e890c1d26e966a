# The PyInstaller recipe for dist/shunt. `make binary` runs it.

from importlib.metadata import files
from pathlib import Path

from PyInstaller.utils.hooks import collect_submodules

root = Path(SPECPATH).parent
package = root / "shunt_trio"

data = [
    (str(path), str(path.parent.relative_to(root)))
    for path in package.rglob("*")
    if path.is_file() and path.suffix not in (".py", ".pyc")
]
# Verbs are imported by name, and a compiled module's imports cannot be seen.
verbs = [f"shunt_trio.cli.{path.stem}" for path in (package / "cli").glob("[a-z]*.py")]
tomli_helpers = [file.name.partition(".")[0] for file in files("tomli") if "__mypyc" in file.name]
hidden = [*verbs, *tomli_helpers]
for name in ("attr", "attrs", "tomli", "msgspec"):
    hidden += collect_submodules(name)

# Optional imports of our dependencies. Development tools in the same venv would satisfy them.
unused = """
    _pytest aiohttp annotated_types brotli cffi click cryptography django hypothesis IPython mypy
    numpy OpenSSL pydantic pygments pytest readline rich setuptools tkinter twisted uvloop yaml
    zstandard
""".split()
# The binary has no extras, even if the venv has.
unused += ["torch", "transformers", "shunt_trio.prefill.checkpoint", "shunt_trio.prefill.encoder"]

analysis = Analysis(
    [str(root / "packaging" / "launch.py")],
    pathex=[str(root)],
    datas=data,
    hiddenimports=hidden,
    excludes=unused,
    # Modules are unpacked at the start. Otherwise a late import would read the binary again, and
    # would end a running gateway once `make install` had replaced that file.
    noarchive=True,
)
EXE(
    PYZ(analysis.pure),
    analysis.scripts,
    analysis.binaries,
    analysis.datas,
    [("X utf8", None, "OPTION")],
    name="shunt",
    strip=True,
    upx=False,
)
