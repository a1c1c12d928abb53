import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or importing it asks the internet for its version.
