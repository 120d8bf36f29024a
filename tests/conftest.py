import os

from hypothesis import settings

from compression_core.machine import prepare_for_paddle

prepare_for_paddle(2)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")
