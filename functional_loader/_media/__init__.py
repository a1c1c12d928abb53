"""What video, sound and robot data share: their inputs, FFmpeg's containers, and exact frames."""
