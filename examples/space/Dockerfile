FROM python:3.14-slim
RUN useradd --create-home --uid 1000 user
USER user
WORKDIR /home/user/app
COPY --chown=user . .
RUN pip install --no-cache-dir --user "$(ls leftmod-*.whl)[playground]"
CMD ["python", "app.py"]
