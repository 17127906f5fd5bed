# Serves a bucket in place of ./models, with the credentials of your shell. See docs/models.md.
#   MODELS=s3://models/prod docker compose -f docker-compose.yml -f docker-compose.bucket.yml up
services:
  onnxserve:
    command: ["--model-repository", "${MODELS:?set it to a bucket, such as s3://models/prod}"]
    # A name without a value is passed on if the shell has it.
    environment:
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      AWS_REGION:
      AWS_ENDPOINT_URL:
      AWS_SKIP_SIGNATURE:
      GOOGLE_SERVICE_ACCOUNT_KEY:
      AZURE_STORAGE_ACCOUNT:
      AZURE_STORAGE_KEY:
      AZURE_STORAGE_SAS_TOKEN:
      AZURE_STORAGE_CONNECTION_STRING:
