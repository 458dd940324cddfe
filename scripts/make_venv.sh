#!/usr/bin/env bash
# Makes a virtual environment with what the build needs. If python3 has torch, it is shared.
set -euo pipefail

venv=$1
python=$venv/bin/python

# pip comes last, so this also repeats a creation that was interrupted.
if [[ ! -x $venv/bin/pip ]]; then
  python3 -m venv "$venv"
  # --system-site-packages would miss a torch that lies in another virtual environment.
  find_torch='import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])'
  if outer=$(python3 -c "$find_torch" 2>/dev/null); then
    inner=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "$outer" >"$inner/shared_torch.pth"
    echo "Sharing the packages in $outer"
  fi
fi
"$python" -m pip install --quiet --disable-pip-version-check 'nanobind>=2.4'
