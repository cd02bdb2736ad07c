"""Model cards, figures, reports and uploads. Only `hub`, `facts` and `loadable` import transformers."""
