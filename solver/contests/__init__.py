"""The public contest formats: their readers, checkers and answers. Only answers need numpy."""
