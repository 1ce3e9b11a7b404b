import java.io.*;
import java.math.*;
import java.util.*;
import java.util.function.BiConsumer;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import org.omg.CORBA.Any;
import org.omg.CORBA.ORB;
import org.omg.CORBA.portable.ValueFactory;

/** The payloads that the Java client sends, by name. */
final class Corpus {
  /** How to put a value into an any, and take it out again. */
  static final class Sample {
    Consumer<Any> insert;
    Function<Any, Object> extract;
  }

  static final Map<String, Sample> ALL = new LinkedHashMap<>();

  enum Status { OPEN, PAID }

  interface Marker extends Serializable {}

  static class Totals implements Serializable { long total = 1000; int count = 2; int day = 3; }

  static class Order implements Serializable {
    String customer = "東京商事";
    final double price = 9.5;
    String note;
    char grade = '上';
    boolean urgent = true;
    byte[] seal = {1, 2, 3};
    Status status = Status.PAID;
    Totals totals = new Totals();
    String payer = customer;
  }

  static class RushOrder extends Order { short hours = 4; }

  static class Link implements Serializable { long id; Link next; }

  static class Loose implements Serializable {
    String text = "shared";
    Object anything = text;
    Object nothing;
    Object[] several = {1, "two", new Totals()};
    Serializable number = 2.5;
    Number count = 7L;
    List<String> tags = new ArrayList<>(Arrays.asList("a", text));
    Map<String, Integer> none;
    Class<?> type = String.class;
  }

  static class Invoice implements Serializable {
    BigDecimal amount = new BigDecimal("1234.50");
    Date due = new Date(1_700_000_000_000L);
    int lines = 3;
  }

  static class Secretive implements Serializable {
    private void writeObject(ObjectOutputStream out) throws IOException { out.writeLong(1); }
  }

  static class Holder implements Serializable { Order order = new RushOrder(); }

  static class Marked implements Serializable { Marker marker; }

  // idlj leaves a valuetype's concrete class to the application.
  static class Address extends Samples.Address {}
  static class Customer extends Samples.Customer {}
  static class Node extends Samples.Node {}
  static class Meter extends Samples.Meter {}
  static class Letter extends Samples.Letter {}

  static <T> void add(String name, T value, BiConsumer<Any, T> insert, Function<Any, Object> extract) {
    Sample sample = new Sample();
    sample.insert = any -> insert.accept(any, value);
    sample.extract = extract;
    ALL.put(name, sample);
  }

  static void object(String name, Serializable value) {
    add(name, value, Any::insert_Value, Any::extract_Value);
  }

  static void factory(ORB orb, String id, Supplier<Serializable> make) {
    ValueFactory factory = stream -> stream.read_value(make.get());
    ((org.omg.CORBA_2_3.ORB) orb).register_value_factory(id, factory);
  }

  static void fill(ORB orb) {
    add("string", "東京", Any::insert_string, Any::extract_string);
    add("wstring", "東京", Any::insert_wstring, Any::extract_wstring);
    add("wchar", '東', Any::insert_wchar, Any::extract_wchar);
    objects();
    collections();
    unions();
    valuetypes(orb);

    object("own_write_object", new Secretive());
    object("list_of_beans", new ArrayList<>(Arrays.asList(new Totals())));
    object("subclass_in_a_field", new Holder());
    object("marker_interface", new Marked());
    object("idl_struct_as_object", new Samples.Point(1, 2));
    object("vector", new Vector<>(Arrays.asList(1)));
  }

  static void objects() {
    object("null", null);
    object("String", "東京");
    object("String_empty", "");
    object("Strings", new String[] {"東京", null, "", "東京", "Osaka"});
    object("Integer", 7);
    object("enum", Status.PAID);
    object("doubles", new double[][] {{1.5}, {}, {2.5, 3.5}});
    object("chars", "東京".toCharArray());
    object("totals", new Totals());
    object("bean", new Order());
    Order annotated = new Order();
    annotated.note = "至急";
    annotated.totals.count++;
    object("bean_annotated", annotated);
    object("subclass", new RushOrder());
    object("beans", new Order[] {new Order(), new Order()});
    object("loose_fields", new Loose());
    Link ring = new Link();
    ring.next = new Link();
    ring.next.next = ring;
    object("cycle", ring);
  }

  static void collections() {
    object("Date", new Date(1_700_000_000_000L));
    object("BigDecimal", new BigDecimal("-12345678901234567890.25"));
    object("BigDecimal_zero", BigDecimal.ZERO);
    object("ArrayList", new ArrayList<>(Arrays.asList("東京", 1, 2L, null, 2.5, true, '字', "")));
    object("ArrayList_empty", new ArrayList<>());
    HashMap<String, Object> map = new HashMap<>();
    map.put("city", "東京");
    map.put("count", 3);
    map.put("when", new Date(5));
    map.put("tags", new ArrayList<>(Arrays.asList("city", "b")));
    object("HashMap", map);
    object("invoice", new Invoice());
    object("other_classes", new LinkedList<>(Arrays.asList(
        new LinkedHashMap<>(map), new TreeMap<>(map), new HashSet<>(map.keySet()), new TreeSet<>(map.keySet()),
        new LinkedHashSet<>(map.keySet()), new java.sql.Timestamp(1234), new java.sql.Date(0), new java.sql.Time(1),
        new UUID(1, 2), (byte) 1, (short) 2, 3f, new long[] {4}, new String[] {"five"}, BigInteger.TEN)));
    // Many times the size of a GIOP fragment, in both directions.
    ArrayList<Object> large = new ArrayList<>();
    for (int i = 0; i < 300; i++) large.addAll(Arrays.asList("item " + i, new Date(i), new byte[i % 7], map));
    large.add(new double[5000]);
    object("large", large);
  }

  static void unions() {
    Samples.ByLong byLong = new Samples.ByLong();
    byLong.other(9, "nine");
    add("union_long", byLong, Samples.ByLongHelper::insert, Samples.ByLongHelper::extract);
    Samples.ByLong byCase = new Samples.ByLong();
    byCase.label(new Samples.Label("zero"));
    add("union_case", byCase, Samples.ByLongHelper::insert, Samples.ByLongHelper::extract);
    Samples.ByShort byShort = new Samples.ByShort();
    byShort.other((short) 7, 1.5);
    add("union_short", byShort, Samples.ByShortHelper::insert, Samples.ByShortHelper::extract);
    Samples.ByEnum byEnum = new Samples.ByEnum();
    byEnum.other(Samples.Color.BLUE, new Samples.Point(1, 2));
    add("union_enum", byEnum, Samples.ByEnumHelper::insert, Samples.ByEnumHelper::extract);
    Samples.ByChar byChar = new Samples.ByChar();
    byChar.other('z', 4);
    add("union_char", byChar, Samples.ByCharHelper::insert, Samples.ByCharHelper::extract);
    Samples.DefaultFirst first = new Samples.DefaultFirst();
    first.other(5, 6);
    add("union_default_first", first, Samples.DefaultFirstHelper::insert, Samples.DefaultFirstHelper::extract);
    add("unions", new Samples.Unions(byLong, byEnum), Samples.UnionsHelper::insert, Samples.UnionsHelper::extract);
  }

  static void valuetypes(ORB orb) {
    factory(orb, Samples.AddressHelper.id(), Address::new);
    factory(orb, Samples.CustomerHelper.id(), Customer::new);
    factory(orb, Samples.NodeHelper.id(), Node::new);
    factory(orb, Samples.MeterHelper.id(), Meter::new);
    factory(orb, Samples.LetterHelper.id(), Letter::new);

    Address address = new Address();
    address.city = "Osaka";
    address.latitude = 34.7;
    Customer customer = new Customer();
    customer.grade = 1;
    customer.home = customer.office = address;
    customer.name = "山田";
    value("value_in_a_value", customer, Samples.CustomerHelper.type());

    Node node = new Node();
    node.next = new Node();
    node.next.id = 2;
    value("values_that_end_together", node, Samples.NodeHelper.type());
    Node ring = new Node();
    ring.next = ring;
    value("value_in_itself", ring, Samples.NodeHelper.type());

    Letter letter = new Letter();
    letter.subject = "hello";
    value("value_with_boxes", letter, Samples.LetterHelper.type());

    Meter meter = new Meter();
    meter.readings = new double[700];
    Arrays.setAll(meter.readings, i -> i / 2.0);
    meter.site = address;
    meter.note = orb.create_any();
    meter.note.insert_Value(new Date(9));
    meter.at = new Samples.Point(1, 2);
    add("value_in_many_chunks", meter, (any, it) -> any.insert_Value(it, Samples.MeterHelper.type()), any -> {
      Samples.Meter it = (Samples.Meter) any.extract_Value();
      return new Object[] {it.readings, it.site, it.note.extract_Value(), it.at};
    });
  }

  static void value(String name, Serializable value, org.omg.CORBA.TypeCode type) {
    add(name, value, (any, it) -> any.insert_Value(it, type), Any::extract_Value);
  }
}
