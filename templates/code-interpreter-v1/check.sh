#!/bin/bash
# Runs in a restored clone. Hosts fetch first what it touches.
set -euo pipefail

run() { curl --silent --show-error --data "{\"code\": \"$1\"}" http://127.0.0.1:49999/execute; }
[[ $(run 'import pandas as pd; int(pd.DataFrame(dict(a=[40, 2])).a.sum())') == *'"text": "42"'* ]]
[[ $(run 'import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()') == *'"png": "iVBOR'* ]]
echo "the kernel returns text and plots"
