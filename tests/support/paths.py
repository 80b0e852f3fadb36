from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
FIXTURES = SHARED / "fixtures" / "modelslim"
VIRTUAL_NPU = ROOT / "tools" / "virtual-npu"
