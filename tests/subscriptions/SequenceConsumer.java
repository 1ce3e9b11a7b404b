import org.omg.CORBA.Any;
import org.omg.CORBA.IntHolder;
import org.omg.CORBA.ORB;
import org.omg.CosNotification.*;
import org.omg.CosNotifyChannelAdmin.*;
import org.omg.CosNotifyComm.SequencePushConsumerPOA;
import org.omg.PortableServer.POAHelper;

/** Takes a new proxy at each start, and prints each number. Usage: SequenceConsumer CHANNEL BATCH_SIZE */
public final class SequenceConsumer extends SequencePushConsumerPOA {
  public static void main(String[] arguments) throws Exception {
    ORB orb = ORB.init(arguments, null);
    POAHelper.narrow(orb.resolve_initial_references("RootPOA")).the_POAManager().activate();
    ConsumerAdmin admin = EventChannelHelper.narrow(orb.string_to_object(arguments[0])).default_consumer_admin();
    SequenceProxyPushSupplier proxy = SequenceProxyPushSupplierHelper.narrow(
        admin.obtain_notification_push_supplier(ClientType.SEQUENCE_EVENT, new IntHolder()));
    Any size = orb.create_any();
    size.insert_long(Integer.parseInt(arguments[1]));
    proxy.set_qos(new Property[] {new Property("MaximumBatchSize", size)});
    proxy.connect_sequence_push_consumer(new SequenceConsumer()._this(orb));
    orb.run();
  }

  public synchronized void push_structured_events(StructuredEvent[] events) {
    for (StructuredEvent event : events) {
      java.util.concurrent.locks.LockSupport.parkNanos(1_000_000);
      System.out.println(event.remainder_of_body.extract_long());
    }
  }

  public void offer_change(EventType[] added, EventType[] removed) {}

  public void disconnect_sequence_push_consumer() {
    System.exit(1);
  }
}
