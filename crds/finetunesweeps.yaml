# Generated from sdk/lorakeet/api by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunesweeps.lorakeet.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: lorakeet.dev
  scope: Namespaced
  names:
    kind: FineTuneSweep
    plural: finetunesweeps
    singular: finetunesweep
    shortNames:
    - fts
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Best
      type: string
      jsonPath: .status.best.name
    - name: Metric
      type: string
      jsonPath: .status.metric
    - name: Score
      type: number
      jsonPath: .status.best.score
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Adapter
      type: string
      jsonPath: .status.result.adapterUri
      priority: 1
    - name: Model
      type: string
      jsonPath: .status.result.modelUri
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: Searches for a FineTuneJob's best settings by successive halving, and delivers the best trial's
          result.
        required:
        - spec
        properties:
          apiVersion:
            type: string
            description: The version of this resource's schema.
          kind:
            type: string
            description: The kind of this resource.
          metadata:
            type: object
          spec:
            properties:
              template:
                properties:
                  className:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                    description: The name of the FineTuneClass to use. Defaults to the namespace's default class,
                      or else the cluster's.
                  model:
                    properties:
                      uri:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must not have '.' or '..' as a folder
                          rule: '!self.matches(r''/\.\.?(/|$)'')'
                        - message: must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder
                            (or gs:// or az://) or pvc://name/folder
                          rule: self.matches(r'^((hf://)?[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*/?|(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                        description: 'The base model''s URI: a Hugging Face Hub repository (hf://org/name or org/name),
                          or a folder in a bucket (s3://, gs:// or az://) or on a PVC (pvc://name/path).'
                      fromJob:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and
                            ''.'''
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                        description: An upstream FineTuneJob in this namespace whose merged or full model to use
                          as the base model. This job waits for it, and starts a new run whenever it has a new result.
                      revision:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The branch, tag or commit on the Hugging Face Hub, pinned to a commit when
                          the run starts. Defaults to main.
                      quantization:
                        description: Quantize the base model to 4 bits (nf4) or 8 bits (int8) with bitsandbytes,
                          as in QLoRA. Defaults to none.
                        enum:
                        - none
                        - nf4
                        - int8
                        type: string
                      adapter:
                        properties:
                          uri:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            x-kubernetes-validations:
                            - message: must not have '.' or '..' as a folder
                              rule: '!self.matches(r''/\.\.?(/|$)'')'
                            - message: must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder
                                (or gs:// or az://) or pvc://name/folder
                              rule: self.matches(r'^((hf://)?[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*/?|(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                            description: The URI of a PEFT LoRA adapter. It accepts the same schemes as model.uri.
                          fromJob:
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-''
                                and ''.'''
                              rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                            description: An upstream FineTuneJob in this namespace whose adapter to use. This job
                              waits for it, and starts a new run whenever it has a new result.
                          revision:
                            maxLength: 256
                            minLength: 1
                            type: string
                            description: The branch, tag or commit on the Hugging Face Hub. Defaults to main.
                          credentialsSecret:
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-''
                                and ''.'''
                              rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                            description: The Secret with credentials for this URI. Defaults to spec.credentialsSecret.
                        type: object
                        x-kubernetes-validations:
                        - message: give either uri or fromJob
                          rule: has(self.uri) != has(self.fromJob)
                        - message: revision is only for the Hub; remove it
                          rule: '!has(self.revision) || (has(self.uri) && (self.uri.startsWith(''hf://'') || !self.uri.contains(''://'')))'
                        description: An existing LoRA adapter to continue training. Defaults to a new adapter.
                      chatTemplate:
                        properties:
                          name:
                            type: string
                            description: A built-in chat template. chatml renders tools, calls and reasoning; the
                              model learns any tokens it lacks.
                            enum:
                            - chatml
                          uri:
                            maxLength: 1024
                            minLength: 1
                            type: string
                            x-kubernetes-validations:
                            - message: must not have '.' or '..' as a folder
                              rule: '!self.matches(r''/\.\.?(/|$)'')'
                            - message: must be s3://bucket/key (or gs:// or az://), pvc://name/path, configmap://name/key,
                                hf://org/name or https://host/path
                              rule: self.matches(r'^((s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|configmap://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|hf://[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|https://[-A-Za-z0-9.]+(:[0-9]+)?([/?][^\x00-\x1f]*)?)$')
                            description: The URI of a Jinja chat template file. It accepts the same schemes as a
                              dataset URI.
                          inline:
                            maxLength: 100000
                            minLength: 1
                            type: string
                            description: The Jinja source of the chat template.
                          kwargs:
                            type: object
                            description: Variables passed to the chat template, such as enable_thinking. They become
                              the exported template's defaults. Limited to 100,000 characters as JSON.
                            x-kubernetes-preserve-unknown-fields: true
                          credentialsSecret:
                            maxLength: 253
                            type: string
                            x-kubernetes-validations:
                            - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-''
                                and ''.'''
                              rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                            description: The Secret with credentials for the template's URI. Defaults to spec.credentialsSecret.
                        type: object
                        x-kubernetes-validations:
                        - message: give either uri or inline
                          rule: '!(has(self.uri) && has(self.inline))'
                        - message: name cannot be used with uri or inline; remove one
                          rule: '!(has(self.name) && (has(self.uri) || has(self.inline)))'
                        description: The chat template that renders conversations. Defaults to the adapter's, the
                          model's, or else a plain one.
                      addTokens:
                        items:
                          maxLength: 256
                          minLength: 1
                          type: string
                        maxItems: 1024
                        minItems: 1
                        type: array
                        description: Tokens to train, either new or already in the tokenizer. Their text in the
                          dataset is tokenized as these tokens, and their rows in the embeddings and the LM head
                          are trained.
                      trustRemoteCode:
                        description: Run the Python code that comes with the model. On a cluster, the FineTuneClass
                          needs limits.allowRemoteCode. Defaults to false.
                        type: boolean
                      credentialsSecret:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and
                            ''.'''
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                        description: The Secret with credentials for the model's URI. Defaults to spec.credentialsSecret.
                    type: object
                    x-kubernetes-validations:
                    - message: give either uri or fromJob
                      rule: has(self.uri) != has(self.fromJob)
                    - message: revision is only for the Hub; remove it
                      rule: '!has(self.revision) || (has(self.uri) && (self.uri.startsWith(''hf://'') || !self.uri.contains(''://'')))'
                    - message: an existing adapter keeps its own tokens; remove addTokens
                      rule: '!(has(self.adapter) && has(self.addTokens))'
                    description: The base model to fine-tune.
                  data:
                    properties:
                      train:
                        description: The training datasets. Required unless training.maxSteps is 0.
                        items:
                          properties:
                            uri:
                              description: 'The dataset''s URI: a file, folder or glob in a bucket (s3://, gs://
                                or az://), a PVC (pvc://) or a ConfigMap (configmap://name/key); a Hugging Face
                                dataset (hf://org/name) or files in it; or a file at https://host/path.'
                              maxLength: 1024
                              minLength: 1
                              type: string
                              x-kubernetes-validations:
                              - message: must not have '.' or '..' as a folder
                                rule: '!self.matches(r''/\.\.?(/|$)'')'
                              - message: must be s3://bucket/key (or gs:// or az://), pvc://name/path, configmap://name/key,
                                  hf://org/name or https://host/path
                                rule: self.matches(r'^((s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|configmap://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|hf://[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|https://[-A-Za-z0-9.]+(:[0-9]+)?([/?][^\x00-\x1f]*)?)$')
                            subset:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The subset of a Hugging Face Hub dataset, or the sheet of a spreadsheet.
                            split:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The split of a Hugging Face Hub dataset. Defaults to train; in data.validation,
                                to validation or else test; in data.test, to test.
                            revision:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The branch, tag or commit of a Hugging Face Hub dataset. Defaults to
                                main.
                            columns:
                              properties:
                                prompt:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the user's message.
                                input:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: A column that is appended to the prompt after a blank line, like
                                    input in the Alpaca format.
                                completion:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the completion to train on.
                                chosen:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the preferred completion, or the preferred conversation,
                                    of a preference pair.
                                rejected:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the rejected completion, or the rejected conversation,
                                    of a preference pair.
                                label:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column that marks an unpaired completion as good (true) or bad
                                    (false).
                                system:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with a system prompt.
                                history:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with earlier turns, as [prompt, completion] pairs.
                                messages:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with a whole conversation, as a list of messages.
                                tools:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the tools that the model may call.
                                text:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with plain text. Every token of it is trained on.
                                image:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: 'The column with an image or a list of images: paths relative to
                                    the data file, URIs, data URLs or bytes.'
                              type: object
                              x-kubernetes-validations:
                              - message: give either messages, or prompt and completion
                                rule: '!has(self.messages) || !(has(self.prompt) || has(self.completion) || has(self.input)
                                  || has(self.history))'
                              - message: text cannot be used with any other column
                                rule: '!has(self.text) || !(has(self.prompt) || has(self.completion) || has(self.input)
                                  || has(self.history) || has(self.messages) || has(self.system) || has(self.tools)
                                  || has(self.chosen) || has(self.rejected) || has(self.label) || has(self.image))'
                              description: The dataset's column names. Needed only if they are not standard names,
                                which are detected.
                            encoding:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The encoding of a text file with no byte-order mark, such as cp1250.
                                Defaults to automatic detection.
                            maxRows:
                              minimum: 1
                              type: integer
                              description: Read only this many rows from the start of the dataset. Defaults to all
                                rows.
                              format: int64
                            repeat:
                              description: How many times each row of this dataset is trained on per epoch. Defaults
                                to 1.
                              maximum: 1000
                              minimum: 1
                              type: integer
                              format: int64
                            credentialsSecret:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                              description: The Secret with credentials for the dataset's URI. Defaults to spec.credentialsSecret.
                          required:
                          - uri
                          type: object
                          x-kubernetes-validations:
                          - message: split and revision are only for a dataset on the Hub; remove them
                            rule: '!(has(self.split) || has(self.revision)) || self.uri.startsWith(''hf://'')'
                          - message: no credentials are sent to an https:// address; use a signed URL
                            rule: '!has(self.credentialsSecret) || !self.uri.startsWith(''https://'')'
                        maxItems: 32
                        minItems: 1
                        type: array
                      validation:
                        items:
                          properties:
                            uri:
                              description: 'The dataset''s URI: a file, folder or glob in a bucket (s3://, gs://
                                or az://), a PVC (pvc://) or a ConfigMap (configmap://name/key); a Hugging Face
                                dataset (hf://org/name) or files in it; or a file at https://host/path.'
                              maxLength: 1024
                              minLength: 1
                              type: string
                              x-kubernetes-validations:
                              - message: must not have '.' or '..' as a folder
                                rule: '!self.matches(r''/\.\.?(/|$)'')'
                              - message: must be s3://bucket/key (or gs:// or az://), pvc://name/path, configmap://name/key,
                                  hf://org/name or https://host/path
                                rule: self.matches(r'^((s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|configmap://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|hf://[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|https://[-A-Za-z0-9.]+(:[0-9]+)?([/?][^\x00-\x1f]*)?)$')
                            subset:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The subset of a Hugging Face Hub dataset, or the sheet of a spreadsheet.
                            split:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The split of a Hugging Face Hub dataset. Defaults to train; in data.validation,
                                to validation or else test; in data.test, to test.
                            revision:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The branch, tag or commit of a Hugging Face Hub dataset. Defaults to
                                main.
                            columns:
                              properties:
                                prompt:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the user's message.
                                input:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: A column that is appended to the prompt after a blank line, like
                                    input in the Alpaca format.
                                completion:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the completion to train on.
                                chosen:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the preferred completion, or the preferred conversation,
                                    of a preference pair.
                                rejected:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the rejected completion, or the rejected conversation,
                                    of a preference pair.
                                label:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column that marks an unpaired completion as good (true) or bad
                                    (false).
                                system:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with a system prompt.
                                history:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with earlier turns, as [prompt, completion] pairs.
                                messages:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with a whole conversation, as a list of messages.
                                tools:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the tools that the model may call.
                                text:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with plain text. Every token of it is trained on.
                                image:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: 'The column with an image or a list of images: paths relative to
                                    the data file, URIs, data URLs or bytes.'
                              type: object
                              x-kubernetes-validations:
                              - message: give either messages, or prompt and completion
                                rule: '!has(self.messages) || !(has(self.prompt) || has(self.completion) || has(self.input)
                                  || has(self.history))'
                              - message: text cannot be used with any other column
                                rule: '!has(self.text) || !(has(self.prompt) || has(self.completion) || has(self.input)
                                  || has(self.history) || has(self.messages) || has(self.system) || has(self.tools)
                                  || has(self.chosen) || has(self.rejected) || has(self.label) || has(self.image))'
                              description: The dataset's column names. Needed only if they are not standard names,
                                which are detected.
                            encoding:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The encoding of a text file with no byte-order mark, such as cp1250.
                                Defaults to automatic detection.
                            maxRows:
                              minimum: 1
                              type: integer
                              description: Read only this many rows from the start of the dataset. Defaults to all
                                rows.
                              format: int64
                            repeat:
                              description: How many times each row of this dataset is trained on per epoch. Defaults
                                to 1.
                              maximum: 1000
                              minimum: 1
                              type: integer
                              format: int64
                            credentialsSecret:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                              description: The Secret with credentials for the dataset's URI. Defaults to spec.credentialsSecret.
                          required:
                          - uri
                          type: object
                          x-kubernetes-validations:
                          - message: split and revision are only for a dataset on the Hub; remove them
                            rule: '!(has(self.split) || has(self.revision)) || self.uri.startsWith(''hf://'')'
                          - message: no credentials are sent to an https:// address; use a signed URL
                            rule: '!has(self.credentialsSecret) || !self.uri.startsWith(''https://'')'
                        maxItems: 32
                        minItems: 1
                        type: array
                        description: 'The validation datasets. Defaults to rows held out from the training data:
                          see validationFraction.'
                      test:
                        items:
                          properties:
                            uri:
                              description: 'The dataset''s URI: a file, folder or glob in a bucket (s3://, gs://
                                or az://), a PVC (pvc://) or a ConfigMap (configmap://name/key); a Hugging Face
                                dataset (hf://org/name) or files in it; or a file at https://host/path.'
                              maxLength: 1024
                              minLength: 1
                              type: string
                              x-kubernetes-validations:
                              - message: must not have '.' or '..' as a folder
                                rule: '!self.matches(r''/\.\.?(/|$)'')'
                              - message: must be s3://bucket/key (or gs:// or az://), pvc://name/path, configmap://name/key,
                                  hf://org/name or https://host/path
                                rule: self.matches(r'^((s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|configmap://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|hf://[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|https://[-A-Za-z0-9.]+(:[0-9]+)?([/?][^\x00-\x1f]*)?)$')
                            subset:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The subset of a Hugging Face Hub dataset, or the sheet of a spreadsheet.
                            split:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The split of a Hugging Face Hub dataset. Defaults to train; in data.validation,
                                to validation or else test; in data.test, to test.
                            revision:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The branch, tag or commit of a Hugging Face Hub dataset. Defaults to
                                main.
                            columns:
                              properties:
                                prompt:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the user's message.
                                input:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: A column that is appended to the prompt after a blank line, like
                                    input in the Alpaca format.
                                completion:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the completion to train on.
                                chosen:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the preferred completion, or the preferred conversation,
                                    of a preference pair.
                                rejected:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the rejected completion, or the rejected conversation,
                                    of a preference pair.
                                label:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column that marks an unpaired completion as good (true) or bad
                                    (false).
                                system:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with a system prompt.
                                history:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with earlier turns, as [prompt, completion] pairs.
                                messages:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with a whole conversation, as a list of messages.
                                tools:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with the tools that the model may call.
                                text:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The column with plain text. Every token of it is trained on.
                                image:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: 'The column with an image or a list of images: paths relative to
                                    the data file, URIs, data URLs or bytes.'
                              type: object
                              x-kubernetes-validations:
                              - message: give either messages, or prompt and completion
                                rule: '!has(self.messages) || !(has(self.prompt) || has(self.completion) || has(self.input)
                                  || has(self.history))'
                              - message: text cannot be used with any other column
                                rule: '!has(self.text) || !(has(self.prompt) || has(self.completion) || has(self.input)
                                  || has(self.history) || has(self.messages) || has(self.system) || has(self.tools)
                                  || has(self.chosen) || has(self.rejected) || has(self.label) || has(self.image))'
                              description: The dataset's column names. Needed only if they are not standard names,
                                which are detected.
                            encoding:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The encoding of a text file with no byte-order mark, such as cp1250.
                                Defaults to automatic detection.
                            maxRows:
                              minimum: 1
                              type: integer
                              description: Read only this many rows from the start of the dataset. Defaults to all
                                rows.
                              format: int64
                            repeat:
                              description: How many times each row of this dataset is trained on per epoch. Defaults
                                to 1.
                              maximum: 1000
                              minimum: 1
                              type: integer
                              format: int64
                            credentialsSecret:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations:
                              - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-''
                                  and ''.'''
                                rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                              description: The Secret with credentials for the dataset's URI. Defaults to spec.credentialsSecret.
                          required:
                          - uri
                          type: object
                          x-kubernetes-validations:
                          - message: split and revision are only for a dataset on the Hub; remove them
                            rule: '!(has(self.split) || has(self.revision)) || self.uri.startsWith(''hf://'')'
                          - message: no credentials are sent to an https:// address; use a signed URL
                            rule: '!has(self.credentialsSecret) || !self.uri.startsWith(''https://'')'
                        maxItems: 32
                        minItems: 1
                        type: array
                        description: The test datasets. They are scored before and after training, and never used
                          to choose a checkpoint.
                      validationFraction:
                        maximum: 0.5
                        minimum: 0
                        type: number
                        description: The fraction of training rows to hold out for validation, chosen by a hash
                          of their content. 0 disables validation. Defaults to 5%, up to 500 rows.
                      systemPrompt:
                        maxLength: 100000
                        minLength: 1
                        type: string
                        description: A system prompt for every conversation that has none of its own.
                      trainOn:
                        description: 'Which assistant turns of a conversation the loss is computed on: all of them,
                          or only the last. Defaults to allAnswers.'
                        enum:
                        - allAnswers
                        - lastAnswer
                        type: string
                      trainOnPrompts:
                        description: Compute the training loss on the prompts too. The validation loss stays on
                          the completions. Only for sft. Defaults to false.
                        type: boolean
                      maxLength:
                        maximum: 16777216
                        minimum: 2
                        type: integer
                        description: The maximum number of tokens in a row. Defaults to what the data needs, up
                          to the model's context length.
                        format: int64
                      maxImagePixels:
                        maximum: 67108864
                        minimum: 1024
                        type: integer
                        description: The most pixels that the model sees of one image, summed over its tiles. Larger
                          images are scaled down, also by the exported processor. Defaults to the limit of the model's
                          own processor.
                        format: int64
                      onTooLong:
                        description: What to do with a conversation longer than maxLength. Plain text is always
                          split, so none of it is lost. Defaults to fail.
                        enum:
                        - fail
                        - skip
                        - truncate
                        type: string
                      onInvalidRow:
                        description: 'What to do with an invalid row: fail the job, or skip the row. Defaults to
                          fail.'
                        enum:
                        - fail
                        - skip
                        type: string
                    type: object
                    x-kubernetes-validations:
                    - message: give either validation or validationFraction
                      rule: '!(has(self.validation) && has(self.validationFraction))'
                    - message: repeat is only for training rows; remove it under validation
                      rule: '!has(self.validation) || self.validation.all(each, !has(each.repeat) || each.repeat
                        == 1)'
                    - message: repeat is only for training rows; remove it under test
                      rule: '!has(self.test) || self.test.all(each, !has(each.repeat) || each.repeat == 1)'
                    description: The training, validation and test datasets.
                  objective:
                    properties:
                      type:
                        description: sft trains on the assistant turns of conversations, and pretrain on every token
                          of plain text. reward trains a reward model on pairs of a chosen and a rejected completion,
                          and dpo trains a language model on such pairs. ppo trains on prompts with a reward model,
                          grpo with graders, and distill with a teacher. kto trains on completions with a true or
                          false label. orpo and simpo train on pairs, like dpo, but with no reference model. Defaults
                          to sft.
                        enum:
                        - sft
                        - pretrain
                        - reward
                        - dpo
                        - ppo
                        - grpo
                        - distill
                        - kto
                        - orpo
                        - simpo
                        type: string
                      dpo:
                        properties:
                          beta:
                            description: DPO's beta. A higher value keeps the model closer to the reference model,
                              which is the model before training. Defaults to 0.1.
                            exclusiveMinimum: true
                            maximum: 100
                            type: number
                            minimum: 0
                        type: object
                        description: 'Settings for type: dpo.'
                      ppo:
                        properties:
                          rewardModel:
                            properties:
                              uri:
                                maxLength: 1024
                                minLength: 1
                                type: string
                                x-kubernetes-validations:
                                - message: must not have '.' or '..' as a folder
                                  rule: '!self.matches(r''/\.\.?(/|$)'')'
                                - message: must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder
                                    (or gs:// or az://) or pvc://name/folder
                                  rule: self.matches(r'^((hf://)?[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*/?|(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                                description: The URI of a full model or a LoRA adapter with a value head. It accepts
                                  the same schemes as model.uri.
                              fromJob:
                                maxLength: 253
                                type: string
                                x-kubernetes-validations:
                                - message: 'must be the name of a Kubernetes object: lower-case letters, digits,
                                    ''-'' and ''.'''
                                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                                description: An upstream FineTuneJob in this namespace, with the reward objective,
                                  whose result to use. This job waits for it, and starts a new run whenever it has
                                  a new result.
                              revision:
                                maxLength: 256
                                minLength: 1
                                type: string
                                description: The branch, tag or commit on the Hugging Face Hub. Defaults to main.
                              credentialsSecret:
                                maxLength: 253
                                type: string
                                x-kubernetes-validations:
                                - message: 'must be the name of a Kubernetes object: lower-case letters, digits,
                                    ''-'' and ''.'''
                                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                                description: The Secret with credentials for this URI. Defaults to spec.credentialsSecret.
                              baseUri:
                                maxLength: 1024
                                minLength: 1
                                type: string
                                x-kubernetes-validations:
                                - message: must not have '.' or '..' as a folder
                                  rule: '!self.matches(r''/\.\.?(/|$)'')'
                                - message: must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder
                                    (or gs:// or az://) or pvc://name/folder
                                  rule: self.matches(r'^((hf://)?[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*/?|(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                                description: The URI of the reward adapter's base model. Defaults to this job's
                                  base model, which is then loaded only once.
                              baseRevision:
                                maxLength: 256
                                minLength: 1
                                type: string
                                description: The branch, tag or commit of baseUri on the Hugging Face Hub. Defaults
                                  to main, or to model.revision if baseUri is this job's base model.
                              baseCredentialsSecret:
                                maxLength: 253
                                type: string
                                x-kubernetes-validations:
                                - message: 'must be the name of a Kubernetes object: lower-case letters, digits,
                                    ''-'' and ''.'''
                                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                                description: The Secret with credentials for baseUri. Defaults to credentialsSecret.
                            type: object
                            x-kubernetes-validations:
                            - message: give either uri or fromJob
                              rule: has(self.uri) != has(self.fromJob)
                            - message: revision is only for the Hub; remove it
                              rule: '!has(self.revision) || (has(self.uri) && (self.uri.startsWith(''hf://'') ||
                                !self.uri.contains(''://'')))'
                            - message: baseRevision is only for a baseUri on the Hub; remove it
                              rule: '!has(self.baseRevision) || (has(self.baseUri) && (self.baseUri.startsWith(''hf://'')
                                || !self.baseUri.contains(''://'')))'
                            description: The reward model that scores sampled completions. It must have the same
                              vocabulary as this job's model.
                          maxNewTokens:
                            description: The maximum number of tokens in a sampled completion. Defaults to 256.
                            maximum: 1048576
                            minimum: 1
                            type: integer
                            format: int64
                          temperature:
                            description: The temperature for sampling completions. Defaults to 1.0.
                            maximum: 10
                            minimum: 0.01
                            type: number
                          klCoefficient:
                            description: The weight of the KL penalty for diverging from the model as it was at
                              the start of the run. Defaults to 0.05.
                            maximum: 1000
                            minimum: 0
                            type: number
                          unfinishedPenalty:
                            description: The penalty subtracted from the reward of a completion that has not ended
                              after maxNewTokens. Defaults to 1.0.
                            maximum: 1000
                            minimum: 0
                            type: number
                          epochs:
                            description: 'The number of PPO epochs: passes over the completions sampled in each
                              step. Defaults to 2.'
                            maximum: 64
                            minimum: 1
                            type: integer
                            format: int64
                          miniBatches:
                            description: The number of mini-batches in each PPO epoch, with one optimizer update
                              for each. Defaults to 1.
                            maximum: 1024
                            minimum: 1
                            type: integer
                            format: int64
                          clipRange:
                            description: 'PPO''s epsilon: each token''s probability ratio is clipped to within this
                              distance of 1. Defaults to 0.2.'
                            exclusiveMinimum: true
                            maximum: 1
                            type: number
                            minimum: 0
                          valueClipRange:
                            description: The value loss clips each predicted value to within this distance of its
                              value at the start of the step. Defaults to 0.2.
                            exclusiveMinimum: true
                            type: number
                            minimum: 0
                          valueCoefficient:
                            description: The weight of the value loss. Defaults to 0.1.
                            maximum: 1000
                            minimum: 0
                            type: number
                          gamma:
                            description: The discount factor per token. Defaults to 1.0.
                            maximum: 1
                            minimum: 0
                            type: number
                          gaeLambda:
                            description: The lambda of generalized advantage estimation (GAE), which trades bias
                              against variance. Defaults to 0.95.
                            maximum: 1
                            minimum: 0
                            type: number
                        required:
                        - rewardModel
                        type: object
                        description: 'Settings for type: ppo.'
                      grpo:
                        properties:
                          graders:
                            description: The graders whose weighted mean is the reward. Each is also a validation
                              metric. Editing one starts a new run, unless only the host, port or query of a URL
                              changes.
                            items:
                              properties:
                                name:
                                  description: The name of the grader's metric, for the status, gates, selectBy
                                    and trackers.
                                  maxLength: 32
                                  type: string
                                  x-kubernetes-validations:
                                  - message: must be a letter followed by letters, digits, '-' and '_'
                                    rule: self.matches(r'^([A-Za-z][-A-Za-z0-9_]*)$')
                                type:
                                  description: How a completion is scored. exact, contains, number, similarity,
                                    jsonFields and toolCall compare it with the reference. regex and jsonSchema
                                    check its form. judge asks a language model, and http your own service.
                                  enum:
                                  - exact
                                  - contains
                                  - regex
                                  - number
                                  - similarity
                                  - jsonSchema
                                  - jsonFields
                                  - toolCall
                                  - judge
                                  - http
                                  type: string
                                extract:
                                  maxLength: 2000
                                  minLength: 1
                                  type: string
                                  description: 'A regular expression that picks the part to grade from both the
                                    completion and the reference: the first group of its last match, or that whole
                                    match if it has no group. Defaults to the whole text.'
                                reference:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: The data column with the reference. Defaults to the row's own completion.
                                pattern:
                                  maxLength: 2000
                                  minLength: 1
                                  type: string
                                  description: 'For type: regex. The regular expression that must match somewhere
                                    in the completion.'
                                schema:
                                  type: object
                                  description: 'For type: jsonSchema. The JSON Schema that the completion must satisfy.
                                    $ref may only point inside it.'
                                  x-kubernetes-preserve-unknown-fields: true
                                prompt:
                                  maxLength: 20000
                                  minLength: 1
                                  type: string
                                  description: 'For type: judge. Tells the judge what makes a completion good.'
                                model:
                                  maxLength: 256
                                  minLength: 1
                                  type: string
                                  description: 'For type: judge. The model name to send to the endpoint.'
                                endpoint:
                                  maxLength: 512
                                  minLength: 1
                                  type: string
                                  description: 'For type: judge and http. A name in the FineTuneClass''s network.graders,
                                    or in a local run a URL.'
                                weight:
                                  description: The grader's weight in the reward, which is the weighted mean of
                                    all graders' scores. Defaults to 1.0.
                                  exclusiveMinimum: true
                                  maximum: 1000
                                  type: number
                                  minimum: 0
                              required:
                              - name
                              - type
                              type: object
                              x-kubernetes-validations:
                              - message: this name is a built-in metric; choose another
                                rule: '!(self.name in [''loss'', ''exactMatch'', ''toolCallMatch'', ''accuracy'',
                                  ''margin'', ''reward'', ''kl'', ''macroF1''])'
                              - message: 'pattern is required for type: regex, and only allowed there'
                                rule: has(self.pattern) == (self.type in ['regex'])
                              - message: 'schema is required for type: jsonSchema, and only allowed there'
                                rule: has(self.schema) == (self.type in ['jsonSchema'])
                              - message: 'prompt is required for type: judge, and only allowed there'
                                rule: has(self.prompt) == (self.type in ['judge'])
                              - message: 'model is required for type: judge, and only allowed there'
                                rule: has(self.model) == (self.type in ['judge'])
                              - message: 'endpoint is required for type: judge and http, and only allowed there'
                                rule: has(self.endpoint) == (self.type in ['judge', 'http'])
                            maxItems: 8
                            minItems: 1
                            type: array
                          samples:
                            description: The number of completions sampled for each prompt. A step has training.globalBatchSize
                              prompts. Defaults to 8.
                            maximum: 1024
                            minimum: 2
                            type: integer
                            format: int64
                          maxNewTokens:
                            description: The maximum number of tokens in a sampled completion. One that is cut off
                              is graded as it is. Defaults to 256.
                            maximum: 1048576
                            minimum: 1
                            type: integer
                            format: int64
                          temperature:
                            description: The temperature for sampling completions. Defaults to 1.0.
                            maximum: 10
                            minimum: 0.01
                            type: number
                          klCoefficient:
                            description: The weight of the KL penalty for diverging from the model as it was at
                              the start of the run. Defaults to 0.0.
                            maximum: 1000
                            minimum: 0
                            type: number
                        required:
                        - graders
                        type: object
                        x-kubernetes-validations:
                        - message: two graders have the same name
                          rule: '!has(self.graders) || self.graders.all(g, self.graders.exists_one(h, h.name ==
                            g.name))'
                        description: 'Settings for type: grpo.'
                      distill:
                        properties:
                          teacher:
                            properties:
                              uri:
                                maxLength: 1024
                                minLength: 1
                                type: string
                                x-kubernetes-validations:
                                - message: must not have '.' or '..' as a folder
                                  rule: '!self.matches(r''/\.\.?(/|$)'')'
                                - message: must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder
                                    (or gs:// or az://) or pvc://name/folder
                                  rule: self.matches(r'^((hf://)?[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*/?|(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                                description: The URI of a full model or a LoRA adapter. It accepts the same schemes
                                  as model.uri.
                              fromJob:
                                maxLength: 253
                                type: string
                                x-kubernetes-validations:
                                - message: 'must be the name of a Kubernetes object: lower-case letters, digits,
                                    ''-'' and ''.'''
                                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                                description: An upstream FineTuneJob in this namespace whose result to use. This
                                  job waits for it, and starts a new run whenever it has a new result.
                              revision:
                                maxLength: 256
                                minLength: 1
                                type: string
                                description: The branch, tag or commit on the Hugging Face Hub. Defaults to main.
                              credentialsSecret:
                                maxLength: 253
                                type: string
                                x-kubernetes-validations:
                                - message: 'must be the name of a Kubernetes object: lower-case letters, digits,
                                    ''-'' and ''.'''
                                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                                description: The Secret with credentials for this URI. Defaults to spec.credentialsSecret.
                              baseUri:
                                maxLength: 1024
                                minLength: 1
                                type: string
                                x-kubernetes-validations:
                                - message: must not have '.' or '..' as a folder
                                  rule: '!self.matches(r''/\.\.?(/|$)'')'
                                - message: must be hf://org/name (gpt2 is hf://openai-community/gpt2), s3://bucket/folder
                                    (or gs:// or az://) or pvc://name/folder
                                  rule: self.matches(r'^((hf://)?[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*/?|(s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                                description: The URI of the teacher adapter's base model. Defaults to the upstream
                                  job's base model with fromJob, and otherwise to this job's, which is then loaded
                                  only once.
                              baseRevision:
                                maxLength: 256
                                minLength: 1
                                type: string
                                description: The branch, tag or commit of baseUri on the Hugging Face Hub. Defaults
                                  to main, or to model.revision if baseUri is this job's base model.
                              baseCredentialsSecret:
                                maxLength: 253
                                type: string
                                x-kubernetes-validations:
                                - message: 'must be the name of a Kubernetes object: lower-case letters, digits,
                                    ''-'' and ''.'''
                                  rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                                description: The Secret with credentials for baseUri. Defaults to credentialsSecret.
                              quantization:
                                enum:
                                - none
                                - nf4
                                - int8
                                type: string
                                description: How to quantize the teacher's weights. Defaults to none, or for an
                                  adapter on this job's base model to model.quantization.
                            type: object
                            x-kubernetes-validations:
                            - message: give either uri or fromJob
                              rule: has(self.uri) != has(self.fromJob)
                            - message: revision is only for the Hub; remove it
                              rule: '!has(self.revision) || (has(self.uri) && (self.uri.startsWith(''hf://'') ||
                                !self.uri.contains(''://'')))'
                            - message: baseRevision is only for a baseUri on the Hub; remove it
                              rule: '!has(self.baseRevision) || (has(self.baseUri) && (self.baseUri.startsWith(''hf://'')
                                || !self.baseUri.contains(''://'')))'
                            description: The model to learn from. It must have the same vocabulary as this job's
                              model.
                          maxNewTokens:
                            description: The maximum number of tokens in a sampled completion. Defaults to 256.
                            maximum: 1048576
                            minimum: 1
                            type: integer
                            format: int64
                        required:
                        - teacher
                        type: object
                        description: 'Settings for type: distill.'
                      kto:
                        properties:
                          beta:
                            description: KTO's beta. A higher value keeps the model closer to the reference model,
                              which is the model before training. Defaults to 0.1.
                            exclusiveMinimum: true
                            maximum: 100
                            type: number
                            minimum: 0
                          desirableWeight:
                            description: The weight of the rows with label true. Raise it if they are much fewer
                              than the others. Defaults to 1.0.
                            exclusiveMinimum: true
                            maximum: 1000
                            type: number
                            minimum: 0
                          undesirableWeight:
                            description: The weight of the rows with label false. Raise it if they are much fewer
                              than the others. Defaults to 1.0.
                            exclusiveMinimum: true
                            maximum: 1000
                            type: number
                            minimum: 0
                        type: object
                        description: 'Settings for type: kto.'
                      orpo:
                        properties:
                          beta:
                            description: The weight of the odds ratio loss, which is added to the SFT loss on the
                              chosen completion. Defaults to 0.1.
                            exclusiveMinimum: true
                            maximum: 100
                            type: number
                            minimum: 0
                        type: object
                        description: 'Settings for type: orpo.'
                      simpo:
                        properties:
                          beta:
                            description: The factor on a completion's mean log-probability, which is its reward.
                              Defaults to 2.0.
                            exclusiveMinimum: true
                            maximum: 100
                            type: number
                            minimum: 0
                          gamma:
                            description: 'The target margin: how much higher the chosen completion''s reward should
                              be than the rejected one''s. Defaults to 0.5.'
                            maximum: 100
                            minimum: 0
                            type: number
                        type: object
                        description: 'Settings for type: simpo.'
                    type: object
                    x-kubernetes-validations:
                    - message: 'dpo is only for type: dpo; set that, or remove it'
                      rule: '!has(self.dpo) || (has(self.type) && self.type == ''dpo'')'
                    - message: 'type: ppo and ppo.rewardModel go together; give both, or neither'
                      rule: has(self.ppo) == (has(self.type) && self.type == 'ppo')
                    - message: 'type: grpo and grpo.graders go together; give both, or neither'
                      rule: has(self.grpo) == (has(self.type) && self.type == 'grpo')
                    - message: 'type: distill and distill.teacher go together; give both, or neither'
                      rule: has(self.distill) == (has(self.type) && self.type == 'distill')
                    - message: 'kto is only for type: kto; set that, or remove it'
                      rule: '!has(self.kto) || (has(self.type) && self.type == ''kto'')'
                    - message: 'orpo is only for type: orpo; set that, or remove it'
                      rule: '!has(self.orpo) || (has(self.type) && self.type == ''orpo'')'
                    - message: 'simpo is only for type: simpo; set that, or remove it'
                      rule: '!has(self.simpo) || (has(self.type) && self.type == ''simpo'')'
                    description: The training objective, which determines the loss.
                  method:
                    properties:
                      type:
                        description: lora trains a low-rank adapter, freeze trains only the last layers, and full
                          trains the whole language model. Defaults to lora.
                        enum:
                        - lora
                        - freeze
                        - full
                        type: string
                      lora:
                        properties:
                          rank:
                            description: The rank of the LoRA matrices. Defaults to 16.
                            maximum: 1024
                            minimum: 1
                            type: integer
                            format: int64
                          alpha:
                            maximum: 65536
                            minimum: 1
                            type: integer
                            description: 'LoRA''s scaling factor: the update is multiplied by alpha / rank. Defaults
                              to twice the rank.'
                            format: int64
                          dropout:
                            description: The dropout probability on the adapter's input. Above 0, the result depends
                              on the number of ranks. Defaults to 0.0.
                            exclusiveMaximum: true
                            minimum: 0
                            type: number
                            maximum: 1
                          targetModules:
                            items:
                              maxLength: 256
                              minLength: 1
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: The linear layers to adapt, by name suffix. Defaults to all those in the
                              language model except the LM head.
                          targetParameters:
                            items:
                              maxLength: 256
                              minLength: 1
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: 'Parameters to adapt outside linear layers, such as MoE experts: [experts.gate_up_proj,
                              experts.down_proj].'
                          modulesToSave:
                            items:
                              maxLength: 256
                              minLength: 1
                              type: string
                            maxItems: 64
                            minItems: 1
                            type: array
                            description: Modules to train in full and save with the adapter, such as lm_head or
                              embed_tokens.
                          init:
                            description: How the adapter is initialized. pissa (PiSSA) starts from the base weights'
                              principal singular vectors, and is exported as a plain LoRA of twice the rank. Defaults
                              to default.
                            enum:
                            - default
                            - pissa
                            type: string
                          rslora:
                            description: Use rank-stabilized LoRA, which scales the update by alpha / sqrt(rank).
                              Defaults to false.
                            type: boolean
                          dora:
                            description: Use DoRA, which also trains the magnitude of each weight row. Defaults
                              to false.
                            type: boolean
                        type: object
                        x-kubernetes-validations:
                        - message: 'dora with init: pissa cannot be exported for the unmodified base model; remove
                            one'
                          rule: '!(has(self.dora) && self.dora && has(self.init) && self.init == ''pissa'')'
                        - message: targetParameters cannot be used with dora, pissa or dropout; remove those
                          rule: '!has(self.targetParameters) || !((has(self.dora) && self.dora) || (has(self.init)
                            && self.init == ''pissa'') || (has(self.dropout) && self.dropout > 0.0))'
                        description: 'The adapter''s settings, for type: lora.'
                      freeze:
                        properties:
                          lastLayers:
                            description: The number of final layers to train. The layers before them are frozen.
                              Defaults to 2.
                            maximum: 1024
                            minimum: 1
                            type: integer
                            format: int64
                        type: object
                        description: 'The layers to train, for type: freeze.'
                      trainVisionTower:
                        description: 'Also train the vision tower and its projector, by the same method. Every step
                          then encodes its images again. Only for type: lora or full, on rows with images. Defaults
                          to false.'
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: 'lora is only for type: lora; remove it'
                      rule: '!has(self.lora) || !has(self.type) || self.type == ''lora'''
                    - message: 'freeze is only for type: freeze; set that, or remove it'
                      rule: '!has(self.freeze) || (has(self.type) && self.type == ''freeze'')'
                    - message: 'trainVisionTower is only for type: lora or full; remove it'
                      rule: '!(has(self.trainVisionTower) && self.trainVisionTower && has(self.type) && self.type
                        == ''freeze'')'
                    description: The fine-tuning method, which determines the weights that are trained.
                  training:
                    properties:
                      epochs:
                        exclusiveMinimum: true
                        maximum: 10000
                        type: number
                        description: The number of passes over the training rows. Defaults to 3, or to as many as
                          maxSteps needs if that is set.
                        minimum: 0
                      maxSteps:
                        maximum: 100000000
                        minimum: 0
                        type: integer
                        description: The maximum number of optimizer steps. 0 only evaluates the model. Defaults
                          to no limit.
                        format: int64
                      globalBatchSize:
                        description: The number of rows in one optimizer step, summed over all ranks. Defaults to
                          16.
                        maximum: 65536
                        minimum: 1
                        type: integer
                        format: int64
                      learningRate:
                        maximum: 1000000
                        minimum: 0
                        type: number
                        description: AdamW's peak learning rate. Defaults to 2e-4 for lora, 5e-5 for freeze and
                          1e-5 for full, and to a tenth of that with every objective except sft, pretrain, reward,
                          orpo and distill.
                      schedule:
                        description: The learning rate schedule after the warmup. Defaults to cosine.
                        enum:
                        - cosine
                        - linear
                        - constant
                        type: string
                      warmupRatio:
                        description: The fraction of all steps during which the learning rate rises to its peak.
                          Defaults to 0.03.
                        maximum: 1
                        minimum: 0
                        type: number
                      warmupSteps:
                        maximum: 100000000
                        minimum: 0
                        type: integer
                        description: The number of steps during which the learning rate rises to its peak, in place
                          of warmupRatio.
                        format: int64
                      finalLearningRateRatio:
                        description: The learning rate that a cosine or linear schedule decays to, as a fraction
                          of the peak. Defaults to 0.0.
                        maximum: 1
                        minimum: 0
                        type: number
                      adamBeta1:
                        description: AdamW's decay rate for the mean of the gradient. Defaults to 0.9.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      adamBeta2:
                        description: AdamW's decay rate for the mean of the squared gradient. Defaults to 0.999.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      adamEpsilon:
                        description: The term that AdamW adds to its denominator. Defaults to 1e-08.
                        maximum: 1
                        minimum: 1.0e-30
                        type: number
                      weightDecay:
                        description: AdamW's decoupled weight decay. Defaults to 0.0.
                        maximum: 10
                        minimum: 0
                        type: number
                      maxGradNorm:
                        description: The gradient norm is clipped to this value. 0 disables clipping. Defaults to
                          1.0.
                        minimum: 0
                        type: number
                      seed:
                        description: The random seed for the adapter's initialization and the order of the rows.
                          Defaults to 0.
                        exclusiveMaximum: true
                        minimum: 0
                        type: integer
                        maximum: 4294967296
                        format: int64
                      neftuneAlpha:
                        description: The scale of NEFTune's embedding noise in training. Above 0, the result depends
                          on the number of ranks. Defaults to 0.0.
                        maximum: 1000
                        minimum: 0
                        type: number
                      routerAuxLossCoefficient:
                        description: The weight of the load-balancing loss when a mixture-of-experts model's routers
                          are trained. 0 disables it. Defaults to 0.001.
                        maximum: 10
                        minimum: 0
                        type: number
                    type: object
                    x-kubernetes-validations:
                    - message: give either warmupSteps or warmupRatio
                      rule: '!(has(self.warmupSteps) && has(self.warmupRatio))'
                    - message: a constant schedule does not decay; remove finalLearningRateRatio
                      rule: '!has(self.finalLearningRateRatio) || !has(self.schedule) || self.schedule != ''constant'''
                    description: The training hyperparameters.
                  evaluation:
                    properties:
                      everySteps:
                        minimum: 1
                        type: integer
                        description: Evaluate on the validation rows and save a checkpoint at this interval in steps.
                          Defaults to evaluating only before and after training, or after each epoch if selectBy
                          is set.
                        format: int64
                      timesPerEpoch:
                        maximum: 1000
                        minimum: 1
                        type: integer
                        description: Evaluate and save this many times in each epoch, the last time at its end,
                          in place of everySteps.
                        format: int64
                      metrics:
                        items:
                          maxLength: 48
                          minLength: 1
                          type: string
                        maxItems: 8
                        type: array
                        description: Built-in metrics to compute besides loss. exactMatch, toolCallMatch and macroF1
                          generate each completion with greedy decoding. kl is the divergence from the base model.
                          An objective's own metrics, such as accuracy, margin or reward, are always computed.
                      graders:
                        items:
                          properties:
                            name:
                              description: The name of the grader's metric, for the status, gates, selectBy and
                                trackers.
                              maxLength: 32
                              type: string
                              x-kubernetes-validations:
                              - message: must be a letter followed by letters, digits, '-' and '_'
                                rule: self.matches(r'^([A-Za-z][-A-Za-z0-9_]*)$')
                            type:
                              description: How a completion is scored. exact, contains, number, similarity, jsonFields
                                and toolCall compare it with the reference. regex and jsonSchema check its form.
                                judge asks a language model, and http your own service.
                              enum:
                              - exact
                              - contains
                              - regex
                              - number
                              - similarity
                              - jsonSchema
                              - jsonFields
                              - toolCall
                              - judge
                              - http
                              type: string
                            extract:
                              maxLength: 2000
                              minLength: 1
                              type: string
                              description: 'A regular expression that picks the part to grade from both the completion
                                and the reference: the first group of its last match, or that whole match if it
                                has no group. Defaults to the whole text.'
                            reference:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The data column with the reference. Defaults to the row's own completion.
                            pattern:
                              maxLength: 2000
                              minLength: 1
                              type: string
                              description: 'For type: regex. The regular expression that must match somewhere in
                                the completion.'
                            schema:
                              type: object
                              description: 'For type: jsonSchema. The JSON Schema that the completion must satisfy.
                                $ref may only point inside it.'
                              x-kubernetes-preserve-unknown-fields: true
                            prompt:
                              maxLength: 20000
                              minLength: 1
                              type: string
                              description: 'For type: judge. Tells the judge what makes a completion good.'
                            model:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: 'For type: judge. The model name to send to the endpoint.'
                            endpoint:
                              maxLength: 512
                              minLength: 1
                              type: string
                              description: 'For type: judge and http. A name in the FineTuneClass''s network.graders,
                                or in a local run a URL.'
                          required:
                          - name
                          - type
                          type: object
                          x-kubernetes-validations:
                          - message: this name is a built-in metric; choose another
                            rule: '!(self.name in [''loss'', ''exactMatch'', ''toolCallMatch'', ''accuracy'', ''margin'',
                              ''reward'', ''kl'', ''macroF1''])'
                          - message: 'pattern is required for type: regex, and only allowed there'
                            rule: has(self.pattern) == (self.type in ['regex'])
                          - message: 'schema is required for type: jsonSchema, and only allowed there'
                            rule: has(self.schema) == (self.type in ['jsonSchema'])
                          - message: 'prompt is required for type: judge, and only allowed there'
                            rule: has(self.prompt) == (self.type in ['judge'])
                          - message: 'model is required for type: judge, and only allowed there'
                            rule: has(self.model) == (self.type in ['judge'])
                          - message: 'endpoint is required for type: judge and http, and only allowed there'
                            rule: has(self.endpoint) == (self.type in ['judge', 'http'])
                        maxItems: 8
                        minItems: 1
                        type: array
                        description: Your own metrics, which score greedily generated completions. Editing the one
                          in selectBy starts a new run.
                      maxNewTokens:
                        maximum: 1048576
                        minimum: 1
                        type: integer
                        description: The maximum number of tokens to generate per completion. Defaults to slightly
                          more than the expected one has, or with graders to twice as many.
                        format: int64
                      selectBy:
                        maxLength: 48
                        minLength: 1
                        type: string
                        description: The metric that selects the best checkpoint as the result. If omitted, the
                          last checkpoint is the result.
                      patience:
                        minimum: 1
                        type: integer
                        description: If set, stop early after this many consecutive evaluations with no improvement
                          in the selectBy metric.
                        format: int64
                      gates:
                        items:
                          properties:
                            metric:
                              description: 'The metric that this gate checks: a built-in one, or a grader''s name.'
                              maxLength: 48
                              minLength: 1
                              type: string
                            split:
                              description: The rows whose score is checked. Defaults to validation.
                              enum:
                              - validation
                              - test
                              type: string
                            min:
                              type: number
                              description: The lowest score that passes. All metrics except loss, margin, reward
                                and kl are fractions from 0 to 1.
                            max:
                              type: number
                              description: The highest score that passes.
                            minImprovement:
                              type: number
                              description: The minimum improvement over the score before fine-tuning, in the metric's
                                own units.
                          required:
                          - metric
                          type: object
                          x-kubernetes-validations:
                          - message: give min, max or minImprovement
                            rule: has(self.min) || has(self.max) || has(self.minImprovement)
                          - message: this metric is a fraction from 0 to 1; write 0.85 for 85%
                            rule: self.metric in ['loss', 'margin', 'reward', 'kl'] || ((!has(self.min) || self.min
                              <= 1.0) && (!has(self.minImprovement) || self.minImprovement <= 1.0))
                        maxItems: 16
                        type: array
                        description: Quality thresholds. The job fails unless the result passes all of them. Its
                          files are kept either way.
                    type: object
                    x-kubernetes-validations:
                    - message: patience needs selectBy
                      rule: '!has(self.patience) || has(self.selectBy)'
                    - message: give either everySteps or timesPerEpoch
                      rule: '!(has(self.everySteps) && has(self.timesPerEpoch))'
                    - message: two graders have the same name
                      rule: '!has(self.graders) || self.graders.all(g, self.graders.exists_one(h, h.name == g.name))'
                    description: How the model is evaluated, and the scores that it must reach.
                  checkpoints:
                    properties:
                      everySteps:
                        minimum: 1
                        type: integer
                        description: If set, save a checkpoint at this interval in steps. The last step is always
                          saved.
                        format: int64
                      everyMinutes:
                        description: Save a checkpoint when this many minutes have passed since the last one. 0
                          disables timed checkpoints. Defaults to 10.
                        maximum: 100000
                        minimum: 0
                        type: number
                      keep:
                        description: The number of recent checkpoints to keep. The checkpoint with the best validation
                          score is also kept. Defaults to 3.
                        maximum: 20
                        minimum: 1
                        type: integer
                        format: int64
                    type: object
                    description: How often checkpoints are saved, and how many are kept.
                  output:
                    properties:
                      uri:
                        maxLength: 512
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must not have '.' or '..' as a folder
                          rule: '!self.matches(r''/\.\.?(/|$)'')'
                        - message: must be s3://bucket/folder (or gs:// or az://) or pvc://name/folder
                          rule: self.matches(r'^((s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?)$')
                        description: The output URI, in a bucket (s3://, gs:// or az://) or on a PVC (pvc://). Each
                          run writes to its run folder, <uri>/<namespace>/<name>/<run id>. Defaults to the FineTuneClass's
                          output.uri.
                      credentialsSecret:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and
                            ''.'''
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                        description: The Secret with credentials for output.uri. Defaults to spec.credentialsSecret.
                      merge:
                        description: 'Also export a merged model: the base model with the adapter merged into its
                          weights. Defaults to false.'
                        type: boolean
                      dtype:
                        enum:
                        - bfloat16
                        - float16
                        - float32
                        type: string
                        description: The dtype of an exported merged or full model. Defaults to 16 bits if merged,
                          else to the training precision.
                      publishUri:
                        maxLength: 512
                        minLength: 1
                        type: string
                        x-kubernetes-validations:
                        - message: must not have '.' or '..' as a folder
                          rule: '!self.matches(r''/\.\.?(/|$)'')'
                        - message: must be s3://bucket/folder (or gs:// or az://), pvc://name/folder, hf://org/name,
                            or oci://registry/name:tag with a lowercase name
                          rule: self.matches(r'^((s3|gs|az)://[A-Za-z0-9][-A-Za-z0-9._]*(/[^\x00-\x1f]*)?|pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/[^\x00-\x1f]*)?|oci://[a-z0-9][-a-z0-9.]*(:[0-9]+)?(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)+:[A-Za-z0-9_][-A-Za-z0-9_.]*|hf://[A-Za-z0-9][-A-Za-z0-9._]*/[A-Za-z0-9][-A-Za-z0-9._]*)$')
                        description: 'Where the result is published after the evaluation gates pass: a folder in
                          a bucket or on a PVC, an image (oci://registry/name:tag) or a Hugging Face Hub repository
                          (hf://org/name). It has no run ID, so manifests in git can refer to it. It is never overwritten.'
                      publishCredentialsSecret:
                        maxLength: 253
                        type: string
                        x-kubernetes-validations:
                        - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and
                            ''.'''
                          rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                        description: The Secret with credentials for output.publishUri, such as an image pull Secret
                          that may push. Defaults to output.credentialsSecret.
                      publishVisibility:
                        enum:
                        - private
                        - public
                        type: string
                        description: The visibility of the repository that an hf:// publishUri creates. Defaults
                          to private.
                    type: object
                    description: Where the checkpoints and the result are stored, and what is exported.
                  resources:
                    properties:
                      nodes:
                        description: The number of training pods. Defaults to 1.
                        maximum: 256
                        minimum: 1
                        type: integer
                        format: int64
                      gpusPerNode:
                        maximum: 64
                        minimum: 0
                        type: integer
                        description: The number of GPUs per training pod, with one rank per GPU. 0 trains on CPUs.
                          Defaults to 1 on a cluster, and to all of the machine's GPUs in a local run.
                        format: int64
                      processesPerNode:
                        maximum: 64
                        minimum: 1
                        type: integer
                        description: The number of ranks per pod when training on CPUs. Defaults to 1.
                        format: int64
                      cpuPerNode:
                        x-kubernetes-int-or-string: true
                        maxLength: 32
                        x-kubernetes-validations:
                        - message: must be a number of cores, such as 8 or 500m
                          rule: 'type(self) == int ? self > 0 : self.matches(r''^([1-9][0-9]*m?|[0-9]*\.[0-9]*[1-9][0-9]*|[1-9][0-9]*\.0+)$'')'
                        description: Each pod's CPU request and limit. Defaults to a request of 2 cores for each
                          GPU, and no limit.
                      memoryPerNode:
                        maxLength: 32
                        type: string
                        x-kubernetes-validations:
                        - message: must be an amount of memory with its unit, such as 64Gi
                          rule: self.matches(r'^([1-9][0-9]*(\.[0-9]+)?[MGT]i?)$')
                        description: Each pod's memory request and limit. Defaults to a request of status.plan.hostMemoryBytes,
                          and no limit.
                    type: object
                    x-kubernetes-validations:
                    - message: processesPerNode is only for CPUs; remove it, or set gpusPerNode to 0
                      rule: '!has(self.processesPerNode) || !has(self.gpusPerNode) || self.gpusPerNode == 0'
                    description: The nodes, GPUs, CPUs and memory to request. They affect the job's speed, not what
                      it learns.
                  runtime:
                    properties:
                      precision:
                        enum:
                        - fp32
                        - bf16
                        - fp16
                        type: string
                        description: The dtype of the base model and the activations. Trainable weights, gradients
                          and optimizer state are always fp32. Defaults to bf16 on GPUs that support it, fp16 with
                          loss scaling on older GPUs, and fp32 on CPUs.
                      zeroStage:
                        maximum: 3
                        minimum: 0
                        type: integer
                        description: DeepSpeed's ZeRO stage. Defaults to the fastest stage that fits the FineTuneClass's
                          gpu.memory. If that is not set, defaults to 0 on one rank, and on several ranks to 1 for
                          lora and 2 for other methods.
                        format: int64
                      offload:
                        type: boolean
                        description: Offload the optimizer state to host (CPU) memory. Defaults to false.
                      gradientCheckpointing:
                        type: boolean
                        description: Recompute each layer's activations in the backward pass, to save memory. Defaults
                          to checkpointing as few layers as the free GPU memory allows, and none on CPUs.
                      attention:
                        enum:
                        - flash
                        - sdpa
                        - padded
                        type: string
                        description: The attention implementation. flash and sdpa compute a prefix that rows share
                          only once; padded uses the model's own attention. Defaults to the first of these that
                          works, with the kernel chosen per layer. With flash, a layer that no flash kernel supports
                          falls back to another kernel, with a warning.
                      microBatchTokens:
                        maximum: 16777216
                        minimum: 1
                        type: integer
                        description: The maximum number of tokens in a rank's micro-batch. A longer row gets a micro-batch
                          of its own. This affects speed and memory, not the result. Defaults to what fits in free
                          GPU memory, and to 2048 on CPUs.
                        format: int64
                    type: object
                    x-kubernetes-validations:
                    - message: offload needs a zeroStage of 1 or more
                      rule: '!has(self.offload) || !self.offload || !has(self.zeroStage) || self.zeroStage > 0'
                    description: Speed and memory settings, such as the precision and the ZeRO stage.
                  tracking:
                    items:
                      properties:
                        type:
                          description: 'The experiment tracker: MLflow or Weights & Biases. The FineTuneClass sets
                            its endpoint.'
                          enum:
                          - mlflow
                          - wandb
                          type: string
                        project:
                          description: The MLflow experiment, or the W&B project or entity/project. Defaults to
                            lorakeet.
                          maxLength: 128
                          type: string
                          x-kubernetes-validations:
                          - message: must be letters, digits, spaces and -_./@
                            rule: self.matches(r'^([-A-Za-z0-9_./@ ]+)$')
                      required:
                      - type
                      type: object
                    maxItems: 2
                    minItems: 1
                    type: array
                    description: Experiment trackers that also receive the metrics. A tracker outage never stops
                      training.
                  credentialsSecret:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                    description: A Secret with credentials, in the job's namespace. Only the keys AWS_ACCESS_KEY_ID,
                      AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN, AWS_REGION, AWS_DEFAULT_REGION, AWS_ENDPOINT_URL,
                      AWS_S3_ADDRESSING_STYLE, AWS_S3_SSE_KMS_KEY_ID, GOOGLE_SERVICE_ACCOUNT_KEY, AZURE_STORAGE_CONNECTION_STRING,
                      AZURE_STORAGE_ACCOUNT_NAME, AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN, AZURE_STORAGE_ENDPOINT,
                      AZURE_CLIENT_ID, AZURE_CLIENT_SECRET, AZURE_TENANT_ID, HF_TOKEN, .dockerconfigjson, MLFLOW_TRACKING_TOKEN,
                      MLFLOW_TRACKING_USERNAME, MLFLOW_TRACKING_PASSWORD, WANDB_API_KEY and GRADER_API_KEY are read.
                      Defaults to the FineTuneClass's Secret, or else the pod's own identity.
                  priorityClassName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be the name of a Kubernetes object: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*)$')
                    description: The PriorityClass of the training pods. It must be in the FineTuneClass's limits.priorityClasses.
                  runKey:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: Arbitrary text. Change it to start a new run from step 0, for example after overwriting
                      the dataset.
                  suspend:
                    description: If true, save a checkpoint and release the GPUs. The run resumes when this is set
                      back to false. Defaults to false.
                    type: boolean
                  suspendAtFraction:
                    exclusiveMinimum: true
                    maximum: 1
                    type: number
                    description: If set, evaluate, save and suspend after this fraction of the run's steps, with
                      the scores in status.suspension. Nothing is exported, gated or published until it is removed.
                      It does not change the result.
                    minimum: 0
                  maxRetries:
                    description: The maximum number of retries after failures. Evictions, preemptions and lost nodes
                      do not count. Defaults to 3.
                    maximum: 1000
                    minimum: 0
                    type: integer
                    format: int64
                  maxRunSeconds:
                    maximum: 2147483648
                    minimum: 1
                    type: integer
                    description: If set, save a checkpoint and fail after this much run time over all attempts.
                      Queued time does not count. The FineTuneClass can set a default and a maximum, as it can for
                      maxQueuedSeconds and cleanupAfterSeconds.
                    format: int64
                  maxQueuedSeconds:
                    maximum: 2147483648
                    minimum: 1
                    type: integer
                    description: If set, fail when the job has waited this long at a stretch for its training pods
                      to run. The first preflight does not count.
                    format: int64
                  cleanupAfterSeconds:
                    maximum: 2147483648
                    minimum: 0
                    type: integer
                    description: If set, delete the job's pods and other child objects this long after it finishes.
                      The FineTuneJob is kept.
                    format: int64
                required:
                - model
                - data
                type: object
                x-kubernetes-validations:
                - message: 'model.quantization, model.adapter and output.merge need method.type: lora'
                  rule: (!has(self.method) || !has(self.method.type) || self.method.type == 'lora') || !((has(self.model.quantization)
                    && self.model.quantization != 'none') || has(self.model.adapter) || (has(self.output) && has(self.output.merge)
                    && self.output.merge))
                - message: output.dtype is only for a merged or full model; set output.merge, or remove it
                  rule: '!has(self.output) || !has(self.output.dtype) || !(!has(self.method) || !has(self.method.type)
                    || self.method.type == ''lora'') || (has(self.output.merge) && self.output.merge)'
                - message: model.adapter keeps its own LoRA settings; remove method.lora
                  rule: '!(has(self.model.adapter) && has(self.method) && has(self.method.lora))'
                - message: model.quantization cannot be used with pissa or targetParameters; remove one
                  rule: '!((has(self.model.quantization) && self.model.quantization != ''none'') && ((has(self.method)
                    && has(self.method.lora) && has(self.method.lora.init) && self.method.lora.init == ''pissa'')
                    || (has(self.method) && has(self.method.lora) && has(self.method.lora.targetParameters))))'
                - message: runtime.zeroStage 3 cannot be used with quantization or pissa; use stage 2
                  rule: '!((has(self.runtime) && has(self.runtime.zeroStage) && self.runtime.zeroStage == 3) &&
                    ((has(self.model.quantization) && self.model.quantization != ''none'') || (has(self.method)
                    && has(self.method.lora) && has(self.method.lora.init) && self.method.lora.init == ''pissa'')))'
                - message: pretrain does not use conversations; remove data.systemPrompt, data.trainOn and model.chatTemplate
                  rule: '!has(self.objective) || !has(self.objective.type) || self.objective.type != ''pretrain''
                    || !(has(self.data.systemPrompt) || has(self.data.trainOn) || has(self.model.chatTemplate))'
                - message: 'data.trainOnPrompts is only for objective.type: sft; remove it'
                  rule: '!has(self.data.trainOnPrompts) || !self.data.trainOnPrompts || !has(self.objective) ||
                    !has(self.objective.type) || self.objective.type == ''sft'''
                - message: 'training.maxSteps: 0 trains nothing; remove suspendAtFraction'
                  rule: '!((has(self.training) && has(self.training.maxSteps) && self.training.maxSteps == 0) &&
                    has(self.suspendAtFraction))'
                - message: 'ppo needs method.type: lora'
                  rule: '!((has(self.objective) && has(self.objective.type) ? self.objective.type : ''sft'') in
                    [''ppo'']) || (!has(self.method) || !has(self.method.type) || self.method.type == ''lora'')'
                - message: this objective trains on its own samples, so it allows no noise; remove dropout and neftuneAlpha
                  rule: '!((has(self.objective) && has(self.objective.type) ? self.objective.type : ''sft'') in
                    [''ppo'', ''grpo'', ''distill''] && ((has(self.method) && has(self.method.lora) && has(self.method.lora.dropout)
                    && self.method.lora.dropout > 0.0) || (has(self.training) && has(self.training.neftuneAlpha)
                    && self.training.neftuneAlpha > 0.0)))'
                - message: runtime.zeroStage 3 cannot shard this objective's reference, reward or teacher model;
                    use stage 2
                  rule: '!((has(self.runtime) && has(self.runtime.zeroStage) && self.runtime.zeroStage == 3) &&
                    ((has(self.objective) && has(self.objective.type) ? self.objective.type : ''sft'') in [''ppo'',
                    ''distill''] || (has(self.objective) && has(self.objective.grpo) && has(self.objective.grpo.klCoefficient)
                    && self.objective.grpo.klCoefficient > 0.0)))'
                - message: in evaluation, a metric must be a grader's name, or one of loss, exactMatch, toolCallMatch,
                    accuracy, margin, reward, kl, macroF1
                  rule: '!has(self.evaluation) || ((!has(self.evaluation.metrics) || self.evaluation.metrics.all(m,
                    (m in [''loss'', ''exactMatch'', ''toolCallMatch'', ''accuracy'', ''margin'', ''reward'', ''kl'',
                    ''macroF1''] || (has(self.evaluation) && has(self.evaluation.graders) && self.evaluation.graders.exists(g,
                    m == g.name || m.startsWith(g.name + ''.''))) || (has(self.objective) && has(self.objective.grpo)
                    && self.objective.grpo.graders.exists(g, m == g.name || m.startsWith(g.name + ''.'')))))) &&
                    (!has(self.evaluation.gates) || self.evaluation.gates.all(each, (each.metric in [''loss'', ''exactMatch'',
                    ''toolCallMatch'', ''accuracy'', ''margin'', ''reward'', ''kl'', ''macroF1''] || (has(self.evaluation)
                    && has(self.evaluation.graders) && self.evaluation.graders.exists(g, each.metric == g.name ||
                    each.metric.startsWith(g.name + ''.''))) || (has(self.objective) && has(self.objective.grpo)
                    && self.objective.grpo.graders.exists(g, each.metric == g.name || each.metric.startsWith(g.name
                    + ''.'')))))) && (!has(self.evaluation.selectBy) || (self.evaluation.selectBy in [''loss'',
                    ''exactMatch'', ''toolCallMatch'', ''accuracy'', ''margin'', ''reward'', ''kl'', ''macroF1'']
                    || (has(self.evaluation) && has(self.evaluation.graders) && self.evaluation.graders.exists(g,
                    self.evaluation.selectBy == g.name || self.evaluation.selectBy.startsWith(g.name + ''.'')))
                    || (has(self.objective) && has(self.objective.grpo) && self.objective.grpo.graders.exists(g,
                    self.evaluation.selectBy == g.name || self.evaluation.selectBy.startsWith(g.name + ''.''))))))'
                - message: the objective's graders are already metrics; give evaluation.graders other names, 8 in
                    all
                  rule: '!(has(self.objective) && has(self.objective.grpo) && has(self.evaluation) && has(self.evaluation.graders))
                    || (size(self.objective.grpo.graders) + size(self.evaluation.graders) <= 8 && !self.objective.grpo.graders.exists(g,
                    self.evaluation.graders.exists(h, h.name == g.name)))'
                - message: 'data.train is required; to only evaluate, set training.maxSteps: 0, and data.validation
                    or data.test'
                  rule: has(self.data.train) || ((has(self.training) && has(self.training.maxSteps) && self.training.maxSteps
                    == 0) && (has(self.data.validation) || has(self.data.test)))
                - message: 'training.maxSteps: 0 trains nothing; remove output.publishUri, output.merge, selectBy
                    and minImprovement'
                  rule: '!(has(self.training) && has(self.training.maxSteps) && self.training.maxSteps == 0) ||
                    !((has(self.output) && (has(self.output.publishUri) || has(self.output.merge))) || (has(self.evaluation)
                    && (has(self.evaluation.selectBy) || (has(self.evaluation.gates) && self.evaluation.gates.exists(each,
                    has(each.minImprovement))))))'
                - message: 'a gate with split: test needs data.test'
                  rule: has(self.data.test) || !has(self.evaluation) || !has(self.evaluation.gates) || !self.evaluation.gates.exists(each,
                    has(each.split) && each.split == 'test')
                description: The spec of each trial's FineTuneJob, before its parameters are set.
              parameters:
                items:
                  properties:
                    path:
                      description: The template's field to vary, such as training.learningRate. It must be one that
                        affects what is learned.
                      maxLength: 128
                      type: string
                      x-kubernetes-validations:
                      - message: must be a field's path, such as method.lora.rank
                        rule: self.matches(r'^([A-Za-z_][-A-Za-z0-9_]*(\.[A-Za-z_][-A-Za-z0-9_]*|\[[0-9]{1,4}\])*)$')
                    values:
                      items:
                        x-kubernetes-preserve-unknown-fields: true
                      maxItems: 100
                      minItems: 1
                      type: array
                      description: The values to try, in place of min and max.
                    min:
                      type: number
                      description: The lowest value to try.
                    max:
                      type: number
                      description: The highest value to try.
                    scale:
                      enum:
                      - linear
                      - log
                      type: string
                      description: How the values from min to max are spaced. Defaults to log for training.learningRate,
                        and otherwise linear.
                  required:
                  - path
                  type: object
                  x-kubernetes-validations:
                  - message: give both min and max
                    rule: has(self.min) == has(self.max)
                  - message: min must be less than max
                    rule: '!(has(self.min) && has(self.max)) || self.min < self.max'
                  - message: a log scale needs a min above 0
                    rule: '!has(self.min) || self.min > 0.0 || !(has(self.scale) ? self.scale == ''log'' : self.path.endsWith(''training.learningRate''))'
                maxItems: 16
                minItems: 1
                type: array
                description: The fields to search. Defaults to the learning rate, from a tenth of the template's
                  to ten times as much.
              metric:
                maxLength: 48
                minLength: 1
                type: string
                description: 'The validation metric that ranks the trials: a built-in one, or a grader''s name.
                  Defaults to the template''s evaluation.selectBy, or else to reward for an objective that has one,
                  or else to loss.'
              trials:
                description: The number of trials. There are fewer if the parameters have fewer combinations. Defaults
                  to 9.
                maximum: 100
                minimum: 1
                type: integer
                format: int64
              firstRungFraction:
                maximum: 1
                minimum: 0.001
                type: number
                description: The fraction of its steps that every trial trains. 1 trains all trials to their ends.
                  Defaults to 1/3 for up to 3 trials, 1/9 for up to 9, and so on.
              parallel:
                description: The maximum number of trials that run at a time. A local run trains one at a time.
                  Defaults to 3.
                maximum: 100
                minimum: 1
                type: integer
                format: int64
              suspend:
                description: If true, all trials save a checkpoint and release their GPUs. They resume when this
                  is set back to false. Defaults to false.
                type: boolean
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: the sweep sets each trial's suspendAtFraction; remove it from the template
              rule: '!has(self.template.suspendAtFraction)'
            - message: 'with training.maxSteps: 0 there is nothing to search; use a FineTuneJob'
              rule: '!has(self.template.training) || !has(self.template.training.maxSteps) || self.template.training.maxSteps
                > 0'
            description: The job to tune, the settings to search, and the number of trials.
          status:
            properties:
              observedGeneration:
                description: The metadata.generation that this status reflects.
                type: integer
                format: int64
              phase:
                type: string
                description: 'The sweep''s phase: Pending, Checking, Queued, Running, Suspended, Succeeded or Failed.'
              reason:
                maxLength: 128
                type: string
                description: A CamelCase reason for the current phase.
              message:
                maxLength: 2000
                type: string
                description: A human-readable explanation of the current phase, with the remedy if there is a problem.
              conditions:
                description: The phase as standard Kubernetes conditions, the same as a FineTuneJob's.
                items:
                  properties:
                    type:
                      description: 'The condition type: Ready, Reconciling or Stalled, as in kstatus; or Complete
                        or Failed, as on a Job.'
                      maxLength: 128
                      type: string
                    status:
                      description: Whether the condition is True or False.
                      type: string
                    reason:
                      description: A CamelCase reason for the condition.
                      maxLength: 128
                      type: string
                    message:
                      description: A human-readable explanation of the condition.
                      maxLength: 2000
                      type: string
                    lastTransitionTime:
                      description: When the condition's status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The metadata.generation that the condition was set for.
                      type: integer
                      format: int64
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  type: object
                maxItems: 8
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              startTime:
                format: date-time
                type: string
                description: When the sweep's current trials were first observed.
              completionTime:
                format: date-time
                type: string
                description: When the sweep succeeded or failed.
              warnings:
                description: Possible problems that do not stop the sweep.
                items:
                  maxLength: 2000
                  type: string
                maxItems: 8
                type: array
              metric:
                maxLength: 128
                type: string
                description: The validation metric that the trials are ranked by.
              steps:
                description: The number of steps trained, summed over all trials.
                minimum: 0
                type: integer
                format: int64
              gpuSeconds:
                description: The GPU-seconds that the current trials have held.
                minimum: 0
                type: integer
                format: int64
              trials:
                description: All trials, including those that have not started.
                items:
                  properties:
                    name:
                      description: The name of the trial's FineTuneJob.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                      type: string
                    parameters:
                      description: The trial's value for each parameter, by path.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    phase:
                      type: string
                      description: The phase of the trial's job, or Pending if it has none yet.
                    reason:
                      maxLength: 128
                      type: string
                      description: Why the trial has lost without a score, such as Diverged.
                    step:
                      description: The number of steps that the trial has trained.
                      minimum: 0
                      type: integer
                      format: int64
                    score:
                      type: number
                      description: The trial's latest value of the sweep's metric.
                    rungScores:
                      items:
                        type: number
                      maxItems: 8
                      type: array
                      description: The trial's score at each rung that it has reached.
                    runId:
                      pattern: ^[0-9a-f]{16}$
                      type: string
                      description: The ID of the trial's run.
                    gpuSeconds:
                      description: The GPU-seconds that the trial's job has held.
                      minimum: 0
                      type: integer
                      format: int64
                  required:
                  - name
                  - parameters
                  type: object
                maxItems: 100
                type: array
              best:
                properties:
                  name:
                    description: The name of the trial's FineTuneJob.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                    type: string
                  parameters:
                    description: The trial's value for each parameter, by path.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  phase:
                    type: string
                    description: The phase of the trial's job, or Pending if it has none yet.
                  reason:
                    maxLength: 128
                    type: string
                    description: Why the trial has lost without a score, such as Diverged.
                  step:
                    description: The number of steps that the trial has trained.
                    minimum: 0
                    type: integer
                    format: int64
                  score:
                    type: number
                    description: The trial's latest value of the sweep's metric.
                  rungScores:
                    items:
                      type: number
                    maxItems: 8
                    type: array
                    description: The trial's score at each rung that it has reached.
                  runId:
                    pattern: ^[0-9a-f]{16}$
                    type: string
                    description: The ID of the trial's run.
                  gpuSeconds:
                    description: The GPU-seconds that the trial's job has held.
                    minimum: 0
                    type: integer
                    format: int64
                required:
                - name
                - parameters
                type: object
                description: The trial that leads so far, and in the end the winner.
              evaluation:
                description: The winner's validation scores before and after fine-tuning.
                items:
                  properties:
                    metric:
                      description: The metric's name. All metrics except loss, margin, reward and kl are fractions
                        from 0 to 1.
                      maxLength: 128
                      type: string
                    before:
                      type: number
                      description: The score before this run's first step.
                    after:
                      type: number
                      description: 'The score of the fine-tuned model, or with training.maxSteps: 0 of the model
                        as it is.'
                    rows:
                      minimum: 0
                      type: integer
                      description: The number of rows that were scored.
                      format: int64
                    low:
                      type: number
                      description: The lower bound of the 95% confidence interval of `after`.
                    high:
                      type: number
                      description: The upper bound of that interval.
                    failed:
                      minimum: 0
                      type: integer
                      description: The number of completions that the grader could not score. They are not part
                        of the score.
                      format: int64
                  required:
                  - metric
                  type: object
                maxItems: 12
                type: array
              test:
                items:
                  properties:
                    metric:
                      description: The metric's name. All metrics except loss, margin, reward and kl are fractions
                        from 0 to 1.
                      maxLength: 128
                      type: string
                    before:
                      type: number
                      description: The score before this run's first step.
                    after:
                      type: number
                      description: 'The score of the fine-tuned model, or with training.maxSteps: 0 of the model
                        as it is.'
                    rows:
                      minimum: 0
                      type: integer
                      description: The number of rows that were scored.
                      format: int64
                    low:
                      type: number
                      description: The lower bound of the 95% confidence interval of `after`.
                    high:
                      type: number
                      description: The upper bound of that interval.
                    failed:
                      minimum: 0
                      type: integer
                      description: The number of completions that the grader could not score. They are not part
                        of the score.
                      format: int64
                  required:
                  - metric
                  type: object
                maxItems: 12
                type: array
                description: The winner's scores on data.test.
              runUri:
                maxLength: 4096
                type: string
                description: The URI of the winner's run folder.
              result:
                properties:
                  adapterUri:
                    maxLength: 4096
                    type: string
                    description: The URI of the folder with the adapter, its tokenizer and its model card.
                  modelUri:
                    maxLength: 4096
                    type: string
                    description: The URI of the folder with the merged model, or with the full model that the freeze
                      or full method trained.
                  reportUri:
                    maxLength: 4096
                    type: string
                    description: The URI of the run's report, a single HTML file.
                  publishedUri:
                    maxLength: 4096
                    type: string
                    description: The value of output.publishUri, once the result has been copied there.
                  publishedDigest:
                    maxLength: 128
                    type: string
                    description: The digest of the published image, or the commit of the published Hub repository.
                  step:
                    minimum: 0
                    type: integer
                    description: The step of the checkpoint that the result was exported from.
                    format: int64
                  digest:
                    description: 'The SHA-256 of the adapter''s weights file, or else the model''s. For several
                      files, a hash of their digests. With training.maxSteps: 0, the pin of the evaluated adapter
                      or model.'
                    maxLength: 128
                    type: string
                  baseRevision:
                    description: The base model's commit or digest.
                    maxLength: 128
                    type: string
                required:
                - digest
                - baseRevision
                type: object
                description: The winner's exported adapter or model. Its report compares all the trials.
              ledger:
                properties:
                  searchHash:
                    description: A hash of the spec fields that start new trials when edited.
                    maxLength: 128
                    type: string
                  retry:
                    maxLength: 128
                    type: string
                    description: A hash of the last observed value of the retry annotation.
                  upstream:
                    properties:
                      writtenHash:
                        description: A hash of the new-run fields as written, including the fromJob names.
                        maxLength: 128
                        type: string
                      parts:
                        description: The upstream results, keyed by model, adapter, reward or teacher.
                        type: object
                        additionalProperties:
                          properties:
                            uri:
                              description: The URI of the upstream job's result.
                              maxLength: 4096
                              type: string
                            credentialsSecret:
                              maxLength: 253
                              type: string
                              description: The Secret that the upstream job wrote its result with.
                            baseUri:
                              maxLength: 4096
                              type: string
                              description: The upstream job's base model, if the result is a teacher's adapter.
                            baseRevision:
                              maxLength: 128
                              type: string
                              description: That base model's commit on the Hugging Face Hub.
                            baseCredentialsSecret:
                              maxLength: 253
                              type: string
                              description: The Secret that the upstream job read that base model with.
                          required:
                          - uri
                          type: object
                    required:
                    - writtenHash
                    - parts
                    type: object
                    description: The results that the template's fromJob fields resolved to.
                  pins:
                    properties:
                      model:
                        description: The base model's commit on the Hugging Face Hub, or the digest of its folder.
                        maxLength: 128
                        type: string
                      adapter:
                        maxLength: 128
                        type: string
                        description: The commit or digest of model.adapter, if the run continues training an adapter.
                      reward:
                        maxLength: 128
                        type: string
                        description: The commit or digest of the reward model.
                      rewardBase:
                        maxLength: 128
                        type: string
                        description: The commit or digest of the reward model's base model, if that differs from
                          the job's.
                      teacher:
                        maxLength: 128
                        type: string
                        description: The commit or digest of the teacher.
                      teacherBase:
                        maxLength: 128
                        type: string
                        description: The commit or digest of the teacher's base model, if that differs from the
                          job's.
                      data:
                        description: The digest of all dataset files.
                        maxLength: 128
                        type: string
                      output:
                        description: The output URI that contains the run folder.
                        maxLength: 4096
                        type: string
                    required:
                    - model
                    - data
                    - output
                    type: object
                    description: The first trial's pins, which the other trials' must match.
                required:
                - searchHash
                type: object
                description: The operator's internal state. Its format may change in any release.
            type: object
            description: The sweep's phase, its trials' scores, and the winner's result.
            default:
              observedGeneration: -1
