"""`PaperInverse`, apart from the other names because importing torch-geometric takes seconds."""

from inverses.paper import PaperInverse as PaperInverse
