import java.io.*;
import java.util.*;
import java.util.concurrent.*;
import org.omg.CORBA.Any;
import org.omg.CORBA.BooleanHolder;
import org.omg.CORBA.ORB;
import org.omg.CORBA.SystemException;
import org.omg.CosEventComm.*;
import org.omg.CosNotification.*;
import org.omg.PortableServer.*;

/** A client on the JDK's ORB. It reads one command a line, and answers each with one line. */
public final class Client {
  static ORB orb;
  static POA poa;
  static final BlockingQueue<Any> pushedToUs = new LinkedBlockingQueue<>();

  public static void main(String[] arguments) throws Exception {
    orb = ORB.init(arguments, null);
    poa = POAHelper.narrow(orb.resolve_initial_references("RootPOA"));
    poa.the_POAManager().activate();
    Corpus.fill(orb);
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
    for (String line; (line = input.readLine()) != null; ) {
      String answer;
      try {
        answer = run(line.split(" "));
      } catch (SystemException error) {
        answer = error.getClass().getSimpleName() + " " + error.minor;
        if (error.minor >>> 16 != 0x4553) error.printStackTrace(); // not one of the service's refusals
      }
      System.out.println(answer);
    }
    System.exit(0);
  }

  static String run(String[] words) throws Exception {
    switch (words[0]) {
      case "names":
        return String.join(" ", Corpus.ALL.keySet());
      case "push": // PROXY NAME
        PushConsumerHelper.narrow(orb.string_to_object(words[1])).push(any(words[2]));
        return "pushed";
      case "push_together": // PROXY NAME...
        org.omg.CosNotifyComm.SequencePushConsumerHelper.narrow(orb.string_to_object(words[1]))
            .push_structured_events(Arrays.stream(words).skip(2).map(Client::event).toArray(StructuredEvent[]::new));
        return "pushed";
      case "pull": // PROXY NAME
        BooleanHolder hasEvent = new BooleanHolder();
        return compare(PullSupplierHelper.narrow(orb.string_to_object(words[1])).try_pull(hasEvent), words[2]);
      case "pull_all": // PROXY, of anys or of structured events; a letter for each pull
        StringBuilder outcomes = new StringBuilder();
        org.omg.CORBA.Object source = orb.string_to_object(words[1]);
        for (BooleanHolder more = new BooleanHolder(true); more.value; ) {
          try {
            if (source._is_a(PullSupplierHelper.id())) PullSupplierHelper.narrow(source).try_pull(more);
            else org.omg.CosNotifyComm.StructuredPullSupplierHelper.narrow(source).try_pull_structured_event(more);
            if (more.value) outcomes.append('r');
          } catch (org.omg.CORBA.DATA_CONVERSION error) {
            outcomes.append('X');
          }
        }
        return outcomes.toString();
      case "consumer":
        return orb.object_to_string(poa.servant_to_reference(new org.omg.CosNotifyComm.PushConsumerPOA() {
          public void push(Any event) { pushedToUs.add(event); }
          public void disconnect_push_consumer() {}
          public void offer_change(EventType[] added, EventType[] removed) {
            Any name = orb.create_any();
            name.insert_string(added[0].type_name);
            pushedToUs.add(name);
          }
        }));
      case "consumed": // NAME
        Any next = pushedToUs.poll(30, TimeUnit.SECONDS);
        return next == null ? "nothing" : compare(next, words[1]);
      case "supplier": // NAME...
        Iterator<String> names = Arrays.stream(words).skip(1).iterator();
        return orb.object_to_string(poa.servant_to_reference(new PullSupplierPOA() {
          public Any try_pull(BooleanHolder has) { return (has.value = names.hasNext()) ? pull() : orb.create_any(); }
          public Any pull() { return any(names.next()); }
          public void disconnect_pull_supplier() {}
        }));
      case "push_at": // CHANNEL NAME, with the OMG's stubs alone
        org.omg.CosEventChannelAdmin.ProxyPushConsumer proxy = org.omg.CosEventChannelAdmin.EventChannelHelper
            .narrow(orb.string_to_object(words[1])).for_suppliers().obtain_push_consumer();
        proxy.connect_push_supplier(null);
        proxy.push(any(words[2]));
        return "pushed";
      case "xa": // SERVICE CALL...
        ES.Service service = ES.ServiceHelper.unchecked_narrow(orb.string_to_object(words[1])).full_reference();
        return XaCalls.run(orb, service, Arrays.asList(words).subList(2, words.length));
      default:
        throw new IllegalArgumentException(words[0]);
    }
  }

  static Any any(String name) {
    Any any = orb.create_any();
    Corpus.ALL.get(name).insert.accept(any);
    return any;
  }

  static StructuredEvent event(String name) {
    FixedEventHeader header = new FixedEventHeader(new EventType("", "%ANY"), "");
    return new StructuredEvent(new EventHeader(header, new Property[0]), new Property[0], any(name));
  }

  /** Against what this ORB would have read from itself. Serialized forms show sharing too. */
  static String compare(Any received, String name) throws Exception {
    Any sent = any(name);
    org.omg.IOP.Codec codec = org.omg.IOP.CodecFactoryHelper.narrow(orb.resolve_initial_references("CodecFactory"))
        .create_codec(new org.omg.IOP.Encoding((short) 0, (byte) 1, (byte) 2));
    // Its codec has only Latin-1 for a string.
    Any expected = name.equals("string") ? sent : codec.decode(codec.encode(sent));
    Corpus.Sample sample = Corpus.ALL.get(name);
    if (!Arrays.equals(typeBytes(codec, received), typeBytes(codec, expected))) return "another type";
    boolean same = Arrays.equals(serialized(sample.extract.apply(received)), serialized(sample.extract.apply(expected)));
    return same ? "intact" : "altered";
  }

  static byte[] typeBytes(org.omg.IOP.Codec codec, Any of) throws Exception {
    Any holder = orb.create_any();
    holder.insert_TypeCode(of.type());
    return codec.encode(holder);
  }

  static byte[] serialized(Object value) throws IOException {
    ByteArrayOutputStream bytes = new ByteArrayOutputStream();
    try (ObjectOutputStream out = new ObjectOutputStream(bytes)) {
      out.writeObject(value);
    }
    return bytes.toByteArray();
  }
}
