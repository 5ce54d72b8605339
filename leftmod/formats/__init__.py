"""The files and folders of bases, whoever wrote them. Each format has one module."""
