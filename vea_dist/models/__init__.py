"""Models as the user gave them: loading, preprocessing and inspection, but no rewriting."""
