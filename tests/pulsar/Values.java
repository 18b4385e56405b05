import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;
import com.google.gson.JsonSerializer;
import java.math.BigDecimal;
import java.nio.file.Path;
import java.time.Duration;
import java.time.temporal.Temporal;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import org.apache.pulsar.client.api.v5.Message;
import org.apache.pulsar.client.api.v5.MessageId;
import org.apache.pulsar.client.api.v5.Producer;
import org.apache.pulsar.client.api.v5.PulsarClient;
import org.apache.pulsar.client.api.v5.PulsarClientException;
import org.apache.pulsar.client.api.v5.auth.PemFileKeyProvider;
import org.apache.pulsar.client.api.v5.config.BackoffPolicy;
import org.apache.pulsar.client.api.v5.config.BatchingPolicy;
import org.apache.pulsar.client.api.v5.config.ChunkingPolicy;
import org.apache.pulsar.client.api.v5.config.CompressionPolicy;
import org.apache.pulsar.client.api.v5.config.CompressionType;
import org.apache.pulsar.client.api.v5.config.ConnectionPolicy;
import org.apache.pulsar.client.api.v5.config.ConsumerEncryptionPolicy;
import org.apache.pulsar.client.api.v5.config.DeadLetterPolicy;
import org.apache.pulsar.client.api.v5.config.ProducerEncryptionPolicy;
import org.apache.pulsar.client.api.v5.config.SubscriptionInitialPosition;
import org.apache.pulsar.client.api.v5.schema.GenericRecord;
import org.apache.pulsar.client.api.v5.schema.Schema;

/** `peer write`, `read` and `reject`, for typed, chunked and encrypted messages, and `peer ids`. */
final class Values {
  private static final Gson JSON =
      new GsonBuilder()
          .serializeNulls()
          .registerTypeAdapter(
              byte[].class, (JsonSerializer<byte[]>) (b, type, c) -> new JsonPrimitive(hex(b)))
          .registerTypeHierarchyAdapter(Temporal.class, asText())
          .registerTypeAdapter(BigDecimal.class, asText())
          .create();
  // Dozens of jobs run at once, and a client for each would cost more than their work.
  private static final Map<String, PulsarClient> CLIENTS = new HashMap<>();

  private final Peer.Job job;
  private final Peer.Options options;
  private final PulsarClient client;
  private final String topic;
  private final Samples.Kind kind;
  private final int count;
  private final Map<String, Path> keyFiles = new LinkedHashMap<>();

  Values(String[] args, Peer.Job job) throws PulsarClientException {
    this.job = job;
    options = new Peer.Options(args, Set.of());
    client = client(args[1], List.of(args).contains("--pause-after"));
    topic = args[2];
    kind = Samples.kind(options.text("--schema", "bytes"), options.number("--size", 100, 0));
    count = options.number("--count", 1, 1);
    for (String pair : options.text("--pem", "").split(",")) {
      if (!pair.isEmpty()) {
        keyFiles.put(pair.split("=", 2)[0], Path.of(pair.split("=", 2)[1]));
      }
    }
  }

  int write() throws Exception {
    var compression = options.choice("--compression", CompressionType.class, CompressionType.NONE);
    int chunk = options.number("--chunk", 0, 0);
    int first = options.number("--first", 0, 0);
    int nulls = options.number("--null-every", 0, 0);
    int pause = options.number("--pause-after", 0, 0);
    options.refuseTheRest();

    var builder =
        client
            .newProducer(schema())
            .topic(topic)
            .blockIfQueueFull(true)
            .compressionPolicy(CompressionPolicy.of(compression));
    if (chunk > 0) {
      builder.batchingPolicy(BatchingPolicy.ofDisabled()); // or the client would not chunk
      builder.chunkingPolicy(ChunkingPolicy.builder().enabled(true).chunkSize(chunk).build());
    }
    if (!keyFiles.isEmpty()) {
      var keys = PemFileKeyProvider.builder();
      keyFiles.forEach(keys::publicKey);
      builder.encryptionPolicy(
          ProducerEncryptionPolicy.builder()
              .publicKeyProvider(keys.build())
              .keyNames(keyFiles.keySet().toArray(String[]::new))
              .build());
    }
    try (Producer<Object> producer = builder.create()) {
      job.ready();
      var sends = new ArrayList<CompletableFuture<MessageId>>();
      for (int i = first; i < first + count; i++) {
        Object value = nulls > 0 && i % nulls == 0 ? null : kind.value().apply(i);
        var message = producer.async().newMessage().value(value).property("index", "" + i);
        sends.add((kind.takesTheKey() ? message : message.key("k" + i % 4)).send());
        if (i + 1 - first == pause || i + 1 - first == count) {
          for (int n = 0; n < sends.size(); n++) {
            MessageId id = sends.get(n).join();
            int index = i + 1 - sends.size() + n;
            job.print("index", index, "id", id.toString(), "id_hex", hex(id.toByteArray()));
          }
          sends.clear();
        }
        while (i + 1 - first == pause && !job.resumed && !job.stopped) {
          Thread.sleep(10);
        }
      }
    }
    return 0;
  }

  int read() throws Exception {
    boolean stream = options.text("--mode", "stream").equals("stream");
    String subscription = options.text("--subscription", "java");
    options.refuseTheRest();

    ConsumerEncryptionPolicy decryption = null;
    if (!keyFiles.isEmpty()) {
      var keys = PemFileKeyProvider.builder();
      keyFiles.forEach(keys::privateKey);
      decryption = ConsumerEncryptionPolicy.builder().privateKeyProvider(keys.build()).build();
    }
    var earliest = SubscriptionInitialPosition.EARLIEST;
    if (stream) {
      var builder = client.newStreamConsumer(schema()).topic(topic).subscriptionName(subscription);
      if (decryption != null) {
        builder.encryptionPolicy(decryption);
      }
      try (var consumer = builder.subscriptionInitialPosition(earliest).subscribe()) {
        return print(consumer::receive, consumer::acknowledgeCumulative);
      }
    }
    var builder = client.newQueueConsumer(schema()).topic(topic).subscriptionName(subscription);
    if (decryption != null) {
      builder.encryptionPolicy(decryption);
    }
    try (var consumer = builder.subscriptionInitialPosition(earliest).subscribe()) {
      return print(consumer::receive, consumer::acknowledge);
    }
  }

  int reject() throws Exception {
    String subscription = options.text("--subscription", "java");
    options.refuseTheRest();

    var moment = Duration.ofMillis(1);
    try (var consumer =
        client
            .newQueueConsumer(schema())
            .topic(topic)
            .subscriptionName(subscription)
            .subscriptionInitialPosition(SubscriptionInitialPosition.EARLIEST)
            .negativeAckRedeliveryBackoff(BackoffPolicy.exponential(moment, moment))
            .deadLetterPolicy(DeadLetterPolicy.builder().maxRedeliverCount(1).build())
            .subscribe()) {
      job.ready();
      while (!job.stopped) {
        Message<Object> message = consumer.receive(Duration.ofMillis(100));
        if (message != null) {
          consumer.negativeAcknowledge(message.id());
        }
      }
    }
    return 0;
  }

  /** Parses the ids that follow the verb, and prints them in the client's order. */
  static int ids(String[] args, Peer.Job job) throws Exception {
    job.ready();
    var ids = new ArrayList<MessageId>();
    for (int i = 1; i < args.length; i++) {
      ids.add(MessageId.fromByteArray(HexFormat.of().parseHex(args[i])));
    }
    ids.sort(null);
    ids.forEach(id -> job.print("id", id.toString(), "id_hex", hex(id.toByteArray())));
    return 0;
  }

  private interface Receiver {
    Message<Object> receive(Duration timeout) throws PulsarClientException;
  }

  private int print(Receiver receiver, java.util.function.Consumer<MessageId> ack)
      throws PulsarClientException {
    job.ready();
    int received = 0;
    while (received < count && !job.stopped) {
      Message<Object> message = receiver.receive(Duration.ofMillis(100));
      if (message != null) {
        job.print(
            "key", message.key().orElse(null),
            "value", JSON.toJsonTree(plain(message.value())),
            "properties", message.properties(),
            "id", message.id().toString(),
            "id_hex", hex(message.id().toByteArray()));
        ack.accept(message.id());
        received++;
      }
    }
    job.print("received", received);
    return received == count ? 0 : 1;
  }

  @SuppressWarnings("unchecked")
  private Schema<Object> schema() {
    return (Schema<Object>) kind.schema();
  }

  private static Object plain(Object value) {
    if (value instanceof byte[] bytes) {
      return Samples.sha256(bytes);
    }
    if (value instanceof com.google.protobuf.Message message) {
      return message.toByteArray();
    }
    if (value instanceof GenericRecord generic) {
      if (generic.nativeObject() instanceof com.google.protobuf.Message message) {
        return message.toByteArray();
      }
      return JsonParser.parseString(generic.nativeObject().toString()); // of Avro or JSON
    }
    return value;
  }

  /** A producer that meets a seal drops the connection, so those that will have their own client. */
  private static synchronized PulsarClient client(String url, boolean meetsASeal)
      throws PulsarClientException {
    String key = url + " " + meetsASeal;
    if (!CLIENTS.containsKey(key)) {
      // A new producer renews its data key on some I/O thread, and what it encrypts meanwhile is
      // unreadable. A single thread has done that before it takes the broker's reply.
      var oneThread = ConnectionPolicy.builder().ioThreads(1).build();
      CLIENTS.put(key, PulsarClient.builder().serviceUrl(url).connectionPolicy(oneThread).build());
    }
    return CLIENTS.get(key);
  }

  private static JsonSerializer<Object> asText() {
    return (value, type, context) -> new JsonPrimitive(value.toString());
  }

  private static String hex(byte[] bytes) {
    return HexFormat.of().formatHex(bytes);
  }
}
