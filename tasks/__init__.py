"""One folder for each task. Installed as `slimline.tasks`."""
