import os

# These tests are of a machine without a GPU, also where there is one.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
