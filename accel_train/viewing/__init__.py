"""Look at a task's scene: in the browser, or as a video."""
