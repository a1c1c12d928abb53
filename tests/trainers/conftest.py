import os

os.environ.update(CUDA_VISIBLE_DEVICES="", HF_HUB_DISABLE_TELEMETRY="1")
# On a busy machine, tiny models spend most of their time waiting for their other threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
