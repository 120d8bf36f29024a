"""One script for each tool. Installed as `slimline.tools`."""
