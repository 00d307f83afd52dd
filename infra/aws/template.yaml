AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Aether's ingest function, with a Function URL and a schedule for its jobs

Parameters:
  SupabaseUrl:
    Type: String
    Description: The project's URL, such as https://abcdefgh.supabase.co
    AllowedPattern: ^https://.+
  SecretName:
    Type: String
    Default: aether
    Description: A Secrets Manager secret with the JSON keys supabase_secret_key and admin_password
  DashboardUrl:
    Type: String
    Default: ""
    Description: The dashboard's URL, for links and the redirect from /
    AllowedPattern: ^(https?://.+)?$
  LlmBaseUrl:
    Type: String
    Default: ""
    Description: An OpenAI-compatible endpoint for evaluators. With it, the secret also needs the key llm_api_key
    AllowedPattern: ^(https?://.+)?$
  LlmModel:
    Type: String
    Default: ""
    Description: The model for evaluators and explanations of alerts
  EmbeddingModel:
    Type: String
    Default: ""
    Description: The model for fact search by meaning
  ArchiveBucket:
    Type: String
    Default: ""
    Description: The name of an existing private bucket for the archive, which uses its prefix aether/
  ArchiveEndpointUrl:
    Type: String
    Default: ""
    Description: >-
      For a bucket outside AWS, such as in Supabase Storage. With it, the secret also needs the keys
      archive_access_key_id and archive_secret_access_key
    AllowedPattern: ^(https://.+)?$
  ArchiveRegion:
    Type: String
    Default: ""
    Description: The bucket's region, if it is not the function's

Conditions:
  HasArchive: !Not [!Equals [!Ref ArchiveBucket, ""]]
  HasArchiveEndpoint: !Not [!Equals [!Ref ArchiveEndpointUrl, ""]]
  HasAwsArchive: !And [!Condition HasArchive, !Not [!Condition HasArchiveEndpoint]]
  HasLlm: !Not [!Equals [!Ref LlmBaseUrl, ""]]

Resources:
  Ingest:
    Type: AWS::Serverless::Function
    Properties:
      CodeUri: ../../dist/aether-lambda.zip
      Handler: aether_ingest.hosted.handler
      Runtime: python3.15
      Architectures: [x86_64]
      MemorySize: 1769 # one whole vCPU
      Timeout: 60
      # Aether checks basic auth itself, and IAM auth would consume the Authorization header.
      FunctionUrlConfig:
        AuthType: NONE
      Policies:
        - !If
          - HasAwsArchive
          - Statement:
              - Effect: Allow
                Action: [s3:GetObject, s3:PutObject, s3:DeleteObject]
                Resource: !Sub "arn:${AWS::Partition}:s3:::${ArchiveBucket}/aether/*"
              - Effect: Allow
                Action: s3:ListBucket # without it, S3 reports a missing object as AccessDenied
                Resource: !Sub "arn:${AWS::Partition}:s3:::${ArchiveBucket}"
          - !Ref AWS::NoValue
      Environment:
        Variables:
          SUPABASE_URL: !Ref SupabaseUrl
          SUPABASE_SECRET_KEY: !Sub "{{resolve:secretsmanager:${SecretName}:SecretString:supabase_secret_key}}"
          AETHER_ADMIN_PASSWORD: !Sub "{{resolve:secretsmanager:${SecretName}:SecretString:admin_password}}"
          AETHER_UI_URL: !Ref DashboardUrl
          AETHER_LLM_BASE_URL: !Ref LlmBaseUrl
          AETHER_LLM_API_KEY: !If
            - HasLlm
            - !Sub "{{resolve:secretsmanager:${SecretName}:SecretString:llm_api_key}}"
            - ""
          AETHER_LLM_MODEL: !Ref LlmModel
          AETHER_EMBEDDING_MODEL: !Ref EmbeddingModel
          AETHER_ARCHIVE_URL: !If [HasArchive, !Sub "s3://${ArchiveBucket}/aether", ""]
          AETHER_ARCHIVE_ENDPOINT_URL: !Ref ArchiveEndpointUrl
          AETHER_ARCHIVE_REGION: !Ref ArchiveRegion
          AETHER_ARCHIVE_ACCESS_KEY_ID: !If
            - HasArchiveEndpoint
            - !Sub "{{resolve:secretsmanager:${SecretName}:SecretString:archive_access_key_id}}"
            - ""
          AETHER_ARCHIVE_SECRET_ACCESS_KEY: !If
            - HasArchiveEndpoint
            - !Sub "{{resolve:secretsmanager:${SecretName}:SecretString:archive_secret_access_key}}"
            - ""
      Events:
        Jobs:
          Type: Schedule
          Properties:
            Description: Delivers webhooks, assembles traces, runs evaluators and archives runs
            Schedule: rate(1 minute)
            Input: '{"run": "jobs"}'

Outputs:
  ApiUrl:
    Description: The value for AETHER_MONITORING_DASHBOARD_URL and AETHER_API_URL
    Value: !GetAtt IngestUrl.FunctionUrl
